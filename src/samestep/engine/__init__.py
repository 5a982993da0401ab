"""The training loop, the step, evaluation and the run's state."""
