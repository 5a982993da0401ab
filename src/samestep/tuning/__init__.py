"""Making any task faster, in ways that change nothing but the rounding."""
