"""The transformer hypernetwork: its network, its other bodies, and its fast and refined forms."""
