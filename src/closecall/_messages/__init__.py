"""The one place that turns findings into words."""

from . import (
    bugs,
    compare,
    gradients,
    judge,
    pair,
    patterns,
    plugin,
    precision_loss,
    sweep,
    triage,
    triage_gradients,
)
from .report import report, summary

__all__ = [
    "bugs",
    "compare",
    "gradients",
    "judge",
    "pair",
    "patterns",
    "plugin",
    "precision_loss",
    "report",
    "summary",
    "sweep",
    "triage",
    "triage_gradients",
]
