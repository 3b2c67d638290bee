"""Arithmetic on counts and coordinates, which floats do exactly.

Noise on such a number would tip the floor or the cast that turns it into an index.
"""

import torch
from torch import Tensor

from ..._core.formats import Format
from ..._program.ir import Node

_GIVES_COUNTS = ("floor", "ceil", "trunc", "round", "sign")
_KEEPS_COUNTS = ("add", "sub", "rsub", "mul", "div", "fmod", "remainder", "_to_copy", "arange")
# Pixel centres lie at halves, and scale factors of 2 or 4 divide those further.
_STEPS_PER_UNIT = 8


def exact_elements(
    node: Node, moves_only: bool, from_counts: bool, y: Tensor, format: Format
) -> Tensor | None:
    """Where the result `y` is a count in every sample. None if it is nowhere."""
    if node.name in _GIVES_COUNTS and moves_only:
        return torch.tensor(True)
    if y.is_complex() or not from_counts or not (moves_only or node.name in _KEEPS_COUNTS):
        return None
    largest = 2 / format.eps
    steps = y * _STEPS_PER_UNIT
    is_whole = (y == y.round()) & (y.abs() <= largest)
    return is_whole | ((steps == steps.round()) & (steps.abs() <= largest))
