"""Stage one: image sources, augmentation, networks, training recipes and extraction."""
