"""The one place that turns findings into words. Importing a module registers its messages."""

from . import bugs, causes, compare, devices, gradients, judge, patterns, plugin, sweep, triage  # noqa: F401
from .report import report, summary

__all__ = ["report", "summary"]
