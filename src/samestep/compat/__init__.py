"""The command lines of five public scripts, turned into configs. PyTorch is imported only to look into a checkpoint."""
