"""Preparing heads and scoring them on episodes."""
