"""Training objectives. Each is a module that turns a batch into a loss."""
