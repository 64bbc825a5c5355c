"""Intervals, paired differences and diagnostics."""
