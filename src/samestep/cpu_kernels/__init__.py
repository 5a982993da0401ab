"""Faster convolutions on the CPU. They change only the rounding, and which random number meets which element."""
