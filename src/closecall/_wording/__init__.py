"""The one place that turns findings into words."""

from . import (
    comparing,
    faults,
    gradients,
    judging,
    logs,
    logs_gradients,
    pairs,
    patterns,
    reruns,
    steps,
    sweeping,
)
from .report import report, summary

__all__ = [
    "comparing",
    "faults",
    "gradients",
    "judging",
    "logs",
    "logs_gradients",
    "pairs",
    "patterns",
    "report",
    "reruns",
    "steps",
    "summary",
    "sweeping",
]
