"""Image sources: folders, manifests and benchmarks, and the one decoder behind them."""
