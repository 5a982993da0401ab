# Tortoise's discrete VAE for speech: 8,192 codes, each for four frames of a log-mel spectrogram.
recipe: graph
options:
  data: null  # a folder of audio files
  val_data: null  # without it, a share of the files is held out
  vars: {sample_rate: 22050, bands: 80}
  dataset: {type: audio_folder, sample_rate: $sample_rate, crop: 40960, val_share: 0.01}
  val_dataset: {}
  sort_by_length: true
  trim: true
  networks:
    # Tortoise's own weights also need band_scales_file: mel_norms.pth.
    log_mel: {type: log_mel, sample_rate: $sample_rate, bands: $bands, fft: 1024, hop: 256, max_frequency: 8000}
    vae: {type: speech_vae, bands: $bands, width: 512, blocks: 3, codes: 8192, code_width: 512, weights: null}
  phases:
    vae:
      injectors:
        mel: {network: log_mel, in: [audio, audio_lengths], out: [mel, mel_lengths]}
        coded: {network: vae, in: [mel, mel_lengths], out: [reconstruction, codes, commitment]}
      losses:
        mse: {type: mel_mse, in: [reconstruction, mel, mel_lengths]}
        commitment: {type: direct, in: commitment, weight: 0.25}
  evaluators:
    error: {type: mel_error, in: [reconstruction, mel, mel_lengths]}
    use: {type: code_use, network: vae, in: codes}
  pictures:
    mels: {type: mel, in: [mel, reconstruction, mel_lengths]}
  predict: {type: audio_codes, network: vae, mel: log_mel}
steps: 50000
batch_size: 8192
micro_batch_size: 128
precision: auto
optimizer: {name: adamw, lr: 3e-4, weight_decay: 0}
eval: {every: 1000 steps, monitor: mse, mode: min}
log: {every: 50 steps}
