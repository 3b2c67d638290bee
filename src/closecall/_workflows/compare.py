"""`compare`: rounding or bug, from two arrays alone."""

from contextlib import suppress
from typing import Any

import numpy as np

from .._arrays.compare.pair import compare_arrays, wrong_structure
from .._arrays.convert import Array, as_array
from .._core.errors import InputError
from .._core.finding import Finding, combine
from .._core.tree import Path, StructureMismatch, align, flatten, label
from .._precision import Precision


def compare(actual: Any, expected: Any, contract: Precision) -> Finding:
    got, due = _arrays(actual, "actual"), _arrays(expected, "expected")
    try:
        paired = align(got, list(due))
    except StructureMismatch as mismatch:
        return wrong_structure(str(mismatch)).under(contract)
    findings = []
    for path, array in zip(due, paired, strict=True):
        findings.append(compare_arrays(array, due[path], contract, label(path)))
        if findings[-1].kind == "bug":
            break
    return combine(findings, lambda each: -(each.resolution or 0))


def _arrays(result: Any, name: str) -> dict[Path, Array]:
    if not (leaves := flatten(result)):
        raise InputError(f"{name} holds no arrays")
    is_plain = all(type(leaf) in (bool, int, float, complex) for leaf in leaves.values())
    if is_plain and isinstance(result, list):
        # A list of numbers is one array, as from tolist(), unless it is ragged.
        with suppress(ValueError):
            if (array := np.array(result)).dtype != object:
                leaves = {(): array}
    return {path: as_array(leaf, name) for path, leaf in leaves.items()}
