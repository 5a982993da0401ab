"""What people do with a run once it has begun: look at it, compare it, use its model."""
