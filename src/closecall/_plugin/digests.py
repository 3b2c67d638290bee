"""What a failed frame held, in brief. `allclose` prints no figures to compare two runs by."""

import math
import sys
from contextlib import suppress
from typing import Any

from .rerun.blame import frames_of

# A frame with more arrays than this is no small test, and they would take long to add up.
_MAX_ARRAYS = 32


def digest(array: Any) -> float | None:
    """The sum of the magnitudes, for a tensor or an array of floats."""
    with suppress(Exception):  # anything may pose as an array
        if hasattr(array, "detach") and array.is_floating_point():
            return float(array.detach().cpu().abs().sum(dtype=sys.modules["torch"].float64))
        if hasattr(array, "__array_interface__") and array.dtype.kind == "f":
            return float(abs(array).sum(dtype=float))
    return None


def digests_of(error: BaseException) -> dict[str, float]:
    """By variable. pytest keeps the operands of a failed `assert` in variables of its own."""
    frames = frames_of(error)
    names = frames[0][0].f_locals if frames else {}
    arrays = [(name, item) for name, item in names.items() if hasattr(type(item), "dtype")]
    found = {name: digest(item) for name, item in arrays[-_MAX_ARRAYS:]}
    return {name: total for name, total in found.items() if total is not None}


def change_in_one_side(first: dict[str, float], again: dict[str, float], sides: list[Any]) -> float:
    """How far one side moved between the runs, if the other stayed, so that the inputs did too."""
    changes = []
    for total in map(digest, sides):
        name = next((name for name in again if again[name] == total and name in first), None)
        if name is None:
            return 0.0
        changes.append(abs(first[name] - again[name]) if math.isfinite(first[name]) else math.inf)
    return 0.0 if min(changes) else max(changes)
