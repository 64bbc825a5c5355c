"""What the `auto` head learns from the base classes, and how it chooses on validation."""
