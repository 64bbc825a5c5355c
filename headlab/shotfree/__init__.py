"""Shot-Free on features: what is meta-trained, and what is solved for new classes."""
