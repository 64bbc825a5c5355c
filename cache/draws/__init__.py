"""Numba draws of row numbers. Episode k of a seed is the same wherever it is drawn."""
