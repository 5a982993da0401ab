"""Optimisers, schedules, loss scaling and weight averaging."""
