"""Cut a graph that a compiler gets wrong down to the smallest parts that still fail."""

from .search import locate_in_graph

__all__ = ["locate_in_graph"]
