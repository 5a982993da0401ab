"""Iterable data sets, which can only be read from their start."""
