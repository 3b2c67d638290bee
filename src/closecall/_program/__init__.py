"""Record a PyTorch reference as a pure dataflow graph, lower it to primitives, and run it."""
