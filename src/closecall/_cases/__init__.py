"""Saved cases as folders. Reading one needs no torch."""
