"""The one place that turns findings into words. Importing a module registers its messages."""

from . import (  # noqa: F401
    bugs,
    causes,
    compare,
    devices,
    gradients,
    judge,
    patterns,
    plugin,
    sweep,
    tasks,
    triage,
    triage_gradients,
)
from .report import report, summary

__all__ = ["report", "summary"]
