"""`compare`: rounding or bug, from two arrays alone."""

import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from .._arrays.compare.pair import compare_arrays, wrong_structure
from .._arrays.convert import Array, as_array
from .._core.errors import InputError
from .._core.finding import Finding, Note, combine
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
    finding = combine(findings, lambda each: -(each.resolution or 0))
    return with_origin(finding, actual, expected)


def with_origin(finding: Finding, *results: Any) -> Finding:
    """Tell the note on the error's size where the results were computed, for its advice."""
    if not finding.has_note("size_lead"):
        return finding
    origins = set(map(_origin, flatten(results).values()))
    ran_on = next(each for each in ("torch", "jax", None, "cpu") if each in origins)
    notes = (
        Note(name, facts | {"ran_on": ran_on} if name == "size_lead" else facts)
        for name, facts in finding.notes
    )
    return replace(finding, notes=tuple(notes))


def _origin(array: Any) -> str | None:
    """The CPU, or the framework if it is on a GPU. None if it may have come from anywhere."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(array, torch.Tensor):
        return {"cpu": "cpu", "cuda": "torch", "xpu": "torch"}.get(array.device.type)
    if jax and isinstance(array, jax.Array):
        return {"cpu": "cpu", "gpu": "jax"}.get(next(iter(array.devices())).platform)
    return None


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
