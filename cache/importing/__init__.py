"""Features made elsewhere, brought into a store."""
