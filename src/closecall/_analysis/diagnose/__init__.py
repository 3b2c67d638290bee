"""Explanations for an output that its contract does not explain."""
