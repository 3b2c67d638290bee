"""The one place that turns findings into words."""

from . import comparing, faults, judging, patterns
from .report import report, summary

__all__ = ["comparing", "faults", "judging", "patterns", "report", "summary"]
