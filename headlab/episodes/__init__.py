"""Features, protocols, and the episodes and batches drawn from them."""
