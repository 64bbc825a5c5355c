"""Many heads on many stores and settings, kept cell by cell."""
