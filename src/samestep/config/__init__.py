"""The settings of a run. Nothing here imports PyTorch, so that a mistake is reported at once."""
