"""The one place that turns findings into words."""

from . import judging, patterns
from .report import report, summary

__all__ = ["judging", "patterns", "report", "summary"]
