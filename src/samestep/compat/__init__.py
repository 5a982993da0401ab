"""The command lines of five public scripts, turned into configs. Nothing here imports PyTorch."""
