"""Training heads on the stored features of the base classes."""
