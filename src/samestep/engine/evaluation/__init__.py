"""Evaluation in which every sample counts once."""
