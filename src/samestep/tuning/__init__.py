"""Making any task faster, in ways that change only the rounding and which random number meets which element."""
