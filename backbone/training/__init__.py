"""The one training loop, with its plans, batches and checkpoints."""
