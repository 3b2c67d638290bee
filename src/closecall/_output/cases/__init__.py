"""Saved cases: the folder's format, its writer and its reader. Nothing here needs torch."""
