"""Outputs that cannot be compared element by element."""

from collections.abc import Sequence

from ..._core.finding import Finding


def wrong_shape(actual_shape: Sequence[int], expected_shape: Sequence[int]) -> Finding:
    facts = {"actual_shape": list(actual_shape), "expected_shape": list(expected_shape)}
    return Finding("bug", "shape", "wrong_shape", facts, firm=True)


def wrong_structure(message: str) -> Finding:
    """`message` is that of a `StructureMismatch`."""
    return Finding("bug", "shape", "wrong_structure", {"mismatch": message}, firm=True)
