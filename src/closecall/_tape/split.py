"""Cut a program into programs for blocks of rows, which fit in the processor's cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._progress import counted
from .program import Node, Program, Source, Value, call
from .schemas import is_pointwise

aten = torch.ops.aten

# 2 MB of float64: a few such tensors stay in cache, and each op outlasts its Python overhead.
_CHUNK_ELEMENTS = 2**18
# Statistics and fingerprints need this many results, so a chunk may grow to 32 MB to hold them.
_MIN_RESULTS, _MAX_CHUNK_ELEMENTS = 256, 2**22
# Enough for a fingerprint, and few enough that a hundred replays take a tenth of a second.
_SAMPLE_ELEMENTS = 2**14
# With fewer chunks than this behind it, a value is cheap enough to work out for each chunk.
_MIN_BOTTLENECK_CHUNKS = 4
_LIKE_POINTWISE = {
    *("_to_copy", "detach", "alias", "expand", "_conj", "zeros_like", "ones_like", "full_like"),
    *("closecall::allow", "closecall::quantise"),
}
_REDUCTIONS = {"sum", "amax", "amin", "prod"}
_ALONG_ONE_DIM = {"slice", "cat", "cumsum"}
_RESHAPES = {"reshape", "unsqueeze", "squeeze"}

# A value and the dimension along which it is cut, or None if it is needed whole.
_Cut = tuple[Value, int | None]


@dataclass(frozen=True)
class Chunk:
    program: Program
    windows: list[tuple[slice, ...]]  # where each of its outputs lies in the whole one

    def take(self, wholes: list[Tensor]) -> list[Tensor]:
        return [whole[window] for whole, window in zip(wholes, self.windows, strict=True)]


def chunks(program: Program) -> Iterator[Chunk]:
    plan = _Plan(program)
    count = plan.count()
    if count <= 1:
        yield Chunk(program, [() for _ in program.outputs])
        return
    for index in counted(range(count), count, "block"):
        yield plan.chunk(plan.grains * index // count, plan.grains * (index + 1) // count)


def sample(program: Program) -> Chunk:
    """The first few rows, for a close look; or all of it, if it cannot be cut."""
    plan = _Plan(program)
    if any(dim is None for _, dim in plan.outputs):
        return Chunk(program, [() for _ in program.outputs])
    wanted = -(-plan.grains * _SAMPLE_ELEMENTS // max(plan.cut_sizes))
    return plan.chunk(0, min(wanted, plan.grains))


def bottlenecks(program: Program) -> list[Value]:
    """Small results of much work, which every chunk needs whole and which can be cut themselves."""
    plan = _Plan(program)
    needed_whole = {
        source: None
        for (value, _), dims in plan.input_dims.items()
        for source, dim in zip(value.node.inputs if value.node else (), dims, strict=True)
        if dim is None and source.node and source.dtype.is_floating_point
    }
    own = ((value, Program([value])) for value in needed_whole if value.size < _CHUNK_ELEMENTS)
    return [value for value, before in own if _Plan(before).count() >= _MIN_BOTTLENECK_CHUNKS]


class _Plan:
    """Each cut dimension is divided into `grains` equal parts, and a chunk takes some of them."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.outputs: list[_Cut] = [(value, _first_long_dim(value)) for value in program.outputs]
        self.needs: dict[Value, set[int | None]] = {}
        self.input_dims: dict[_Cut, list[int | None]] = {}
        for value, dim in self.outputs:
            self.needs.setdefault(value, set()).add(dim)
        for node in reversed(program.nodes):
            for value in node.results:
                self._pass_back(node, value)
        cuts = [(v, dim) for v, dims in self.needs.items() for dim in dims if dim is not None]
        self.grains = math.gcd(*(value.shape[dim] for value, dim in cuts))
        self.cut_sizes = [value.size for value, _ in cuts]

    def _pass_back(self, node: Node, value: Value) -> None:
        needs = self.needs.get(value, set())
        for dim in needs - {None}:
            dims = _input_dims(node, dim) if dim is not None else None
            if dims is None:
                needs.add(None)
                continue
            self.input_dims[value, dim] = dims
            for source, source_dim in zip(node.inputs, dims, strict=True):
                self.needs.setdefault(source, set()).add(source_dim)
        if None in needs:
            for source in node.inputs:
                self.needs.setdefault(source, set()).add(None)

    def count(self) -> int:
        """As many chunks as help, while the work that each repeats at most doubles the whole."""
        if any(dim is None for _, dim in self.outputs):
            return 1
        repeated = sum(value.size for value, dims in self.needs.items() if None in dims)
        largest, results = max(self.cut_sizes), min(value.size for value, _ in self.outputs)
        allowed = max(results // _MIN_RESULTS, largest // _MAX_CHUNK_ELEMENTS)
        wanted = min(largest // _CHUNK_ELEMENTS, allowed)
        return min(wanted, self.grains, sum(self.cut_sizes) // max(repeated, 1))

    def chunk(self, first: int, last: int) -> Chunk:
        made: dict[_Cut, Value] = {}

        def window(value: Value, dim: int) -> slice:
            grain = value.shape[dim] // self.grains
            return slice(first * grain, last * grain)

        def shape(value: Value, dim: int) -> tuple[int, ...]:
            length = value.shape[dim] // self.grains * (last - first)
            return (*value.shape[:dim], length, *value.shape[dim + 1 :])

        def part(value: Value, dim: int | None) -> Value:
            if dim is None:
                return value
            if (value, dim) not in made:
                rows = window(value, dim)
                args = value, dim, rows.start, rows.stop
                made[value, dim] = (
                    call(aten.slice.Tensor, args, value, Source("slice"), shape=shape(value, dim))
                    if value.data is None or value.role is None
                    else replace(
                        value,
                        shape=shape(value, dim),
                        data=aten.slice.Tensor(value.data, *args[1:]),
                    )
                )
            return made[value, dim]

        for (value, dim), dims in reversed(self.input_dims.items()):
            assert value.node is not None and dim is not None
            parts = [part(*cut) for cut in zip(value.node.inputs, dims, strict=True)]
            made[value, dim] = _resized(value.node, parts, shape(value, dim))
        windows = [(*[slice(None)] * (d or 0), window(v, d or 0)) for v, d in self.outputs]
        return Chunk(Program([part(*cut) for cut in self.outputs]), windows)


def _resized(whole: Node, inputs: list[Value], shape: tuple[int, ...]) -> Value:
    remaining = iter(inputs)
    node = whole.copy(lambda _: next(remaining))
    if whole.name == "expand":
        node.args = inputs[0], list(shape)
    elif whole.name in _RESHAPES:
        node.become(aten.reshape.default, (inputs[0], list(shape)), {})
    return node.add_output(shape, whole.results[0].dtype)


def _first_long_dim(value: Value) -> int | None:
    return next((dim for dim, size in enumerate(value.shape) if size > 1 and value.size), None)


def _input_dims(node: Node, dim: int) -> list[int | None] | None:
    """How to cut the node's inputs so as to cut its result along `dim`; None if one cannot."""
    if len(node.outputs) != 1 or not node.inputs or not all(v.size for v in node.inputs):
        return None
    out, x, name = node.results[0], node.inputs[0], node.name
    rank = len(x.shape)
    if is_pointwise(node.op) or name in _LIKE_POINTWISE:
        dims = [dim - len(out.shape) + len(value.shape) for value in node.inputs]
        pairs = zip(node.inputs, dims, strict=True)
        return [d if d >= 0 and value.shape[d] > 1 else None for value, d in pairs]
    if name in ("mm", "bmm"):
        return [None if dim == rank - 1 else dim, None if dim == rank - 2 else dim]
    if name in _RESHAPES:
        before = math.prod(out.shape[:dim])
        same = (d for d in range(rank) if math.prod(x.shape[:d]) == before and x.shape[d] > 1)
        return [next(same)] if any(math.prod(x.shape[:d]) == before for d in range(rank)) else None
    if name in _REDUCTIONS:
        reduced = node.get("dim")
        reduced = {d % rank for d in ([reduced] if isinstance(reduced, int) else reduced or ())}
        kept = [d for d in range(rank) if d not in reduced]
        return [dim if len(out.shape) == rank else kept[dim]]
    if name in _ALONG_ONE_DIM:
        return None if node.get("dim") % rank == dim else [dim] * len(node.inputs)
    if name == "permute":
        return [node.get("dims")[dim] % rank]
    if name in ("t", "transpose"):
        a, b = (0, rank - 1) if name == "t" else (node.get("dim0") % rank, node.get("dim1") % rank)
        return [{a: b, b: a}.get(dim, dim)]
    return None
