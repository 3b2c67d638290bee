"""Saved cases: the folder's format, its writer and its reader. Nothing here needs torch."""

from .folders import check_free

__all__ = ["check_free"]
