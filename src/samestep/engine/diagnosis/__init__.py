"""Looking into one update: which micro-batch, which sample and which layer made it what it was."""
