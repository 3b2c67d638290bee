"""Cut a graph that a compiler gets wrong down to the smallest subgraphs that still fail."""
