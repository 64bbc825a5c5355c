"""Numba kernels for the heads that solve a small problem in each episode."""
