"""Record a PyTorch reference as a pure program. The home of private torch APIs."""
