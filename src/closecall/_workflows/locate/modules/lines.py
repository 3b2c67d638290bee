"""The line and the module to report for an op."""

import sys
from dataclasses import replace
from typing import Any

import torch

from ...._program.capture.sources import Sources
from ...._program.ir import Op, Source
from .calls import ModuleNames


class Lines(Sources):
    def __init__(self, names: ModuleNames) -> None:
        super().__init__()
        self._known = names
        self._forward: dict[int, Source] = {}  # by the number of the autograd node that it made

    def of(self, op: Op) -> Source:
        """PyTorch's own backward formulas have no line, and get that of their forward op."""
        source, node = super().of(op), torch._C._current_autograd_node()
        if node is None:
            source = source if source.file else _in_pytorch_module(source)
            self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, source)
            return source
        made = self._forward.get(node._sequence_nr())
        if made is None or hasattr(node, "_forward_cls"):
            return replace(source, module=None)
        return replace(made, op=source.op)

    def _name(self, module: torch.nn.Module, root: torch.nn.Module) -> str | None:
        return self._known.of(module, is_outermost=False) or None


def _in_pytorch_module(source: Source) -> Source:
    """A model made only of PyTorch's own modules has no line of the user's."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "forward":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__package__") == __package__:
        return source
    return replace(source, file=frame.f_code.co_filename, line=frame.f_lineno)
