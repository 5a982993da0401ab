"""Audio files, log-mel spectrograms and the quantisers that turn them into codes."""
