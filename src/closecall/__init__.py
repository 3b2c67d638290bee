"""Rounding or bug? Verdicts for failing numerical tests of tensor kernels.

PYTEST_DONT_REWRITE, or pytest would warn whenever this was imported before it started.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._api import assert_gradients, assert_matches, judge, judge_gradients, locate, tolerance
    from ._arrays.compare.pair import compare
    from ._core.errors import InputError
    from ._precision import Precision
    from ._verdict import Tolerance, Verdict

__all__ = [
    "InputError",
    "Precision",
    "Tolerance",
    "Verdict",
    "assert_gradients",
    "assert_matches",
    "compare",
    "judge",
    "judge_gradients",
    "locate",
    "tolerance",
]

# Imported on first use, so that importing closecall loads neither NumPy nor torch.
_HOMES = {
    "InputError": "_core.errors",
    "Precision": "_precision",
    "Tolerance": "_verdict",
    "Verdict": "_verdict",
    "assert_gradients": "_api",
    "assert_matches": "_api",
    "compare": "_arrays.compare.pair",
    "judge": "_api",
    "judge_gradients": "_api",
    "locate": "_api",
    "tolerance": "_api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'closecall' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
