"""Timings beside their baselines, and other measurements too long for the tests."""
