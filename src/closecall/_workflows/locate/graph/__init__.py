"""Cut a graph that a compiler gets wrong down to the smallest parts that still fail."""
