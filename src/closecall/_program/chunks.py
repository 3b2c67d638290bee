"""Cut a program into programs for blocks of its outputs, which fit in the processor's cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._arrays.windows import Window
from .._core.progress import counted
from . import ops
from .ir import Node, Program, Source, Value, call
from .schemas import is_pointwise

aten = torch.ops.aten

# Budget: 2 MB of float64: a few such tensors stay in cache, and each op outlasts its Python
# overhead.
_CHUNK_ELEMENTS = 2**18
# Budget: statistics and reproductions need this many results, so a chunk may grow to 32 MB to hold
# them.
_MIN_RESULTS, _MAX_CHUNK_ELEMENTS = 256, 2**22
# Budget: enough for a reproduction, and few enough that a hundred replays take a tenth of a second.
_SAMPLE_ELEMENTS = 2**14
# Budget: with fewer chunks than this behind it, a value is cheap enough to work out for each chunk.
_MIN_BOTTLENECK_CHUNKS = 4
# Budget: halving must leave at most this share of the elements. A cube's halves have 2/3 of its
# faces.
_WORTH_HALVING = 0.8

_Dims = tuple[int | None, ...]  # along which each output is cut
# A value and the dimension along which it is cut, or None if it is needed whole.
_Cut = tuple[Value, int | None]


@dataclass(frozen=True)
class Chunk:
    program: Program
    windows: list[Window]  # where each of its outputs lies in the whole one

    def take(self, wholes: list[Tensor]) -> list[Tensor]:
        return [whole[window] for whole, window in zip(wholes, self.windows, strict=True)]


def chunks(program: Program) -> Iterator[Chunk]:
    cuts = _cuts(program)
    windows = [tuple(slice(0, length) for length in value.shape) for value in program.outputs]
    return counted(_tiles(Chunk(program, windows), cuts), math.prod(n for _, n in cuts), "block")


def _tiles(whole: Chunk, cuts: list[tuple[_Dims, int]]) -> Iterator[Chunk]:
    if not cuts:
        yield whole
        return
    plan = _ChunkPlan(whole.program, cuts[0][0])
    count = min(cuts[0][1], plan.grains)
    for index in range(count):
        part = plan.chunk(plan.grains * index // count, plan.grains * (index + 1) // count)
        windows = list(map(_within, whole.windows, part.windows))
        yield from _tiles(Chunk(part.program, windows), cuts[1:])


def _within(outer: Window, inner: Window) -> Window:
    pairs = zip(outer, inner, strict=True)
    return tuple(slice(a.start + b.start, a.start + b.stop) for a, b in pairs)


def _cuts(program: Program) -> list[tuple[_Dims, int]]:
    """Into how many parts along which dimensions: rows, and in a huge program others too."""
    if max(sizes(program), default=0) < 2 * _CHUNK_ELEMENTS:
        return []
    plan = _ChunkPlan(program)
    count, cuts = plan.count(), {}
    is_huge = max(sizes(program)) > _MAX_CHUNK_ELEMENTS
    if count > 1:
        cuts[plan.dims], program = count, plan.last_of(count)
    while is_huge and _is_unwieldy(program) and (halving := _best_halving(program)):
        dims, program = halving
        cuts[dims] = 2 * cuts.get(dims, 1)
    return list(cuts.items())


def sizes(program: Program, with_leaves: bool = True) -> list[int]:
    """Of the values that take memory of their own."""
    results = (v for node in program.nodes if node.name not in ops.VIEWS for v in node.results)
    return [value.size for value in (*results, *program.leaves * with_leaves)]


def _is_unwieldy(program: Program) -> bool:
    if max(sizes(program)) > _MAX_CHUNK_ELEMENTS:
        return True
    has_enough = min(value.size for value in program.outputs) >= 2 * _MIN_RESULTS
    return has_enough and max(sizes(program, False), default=0) > 1.5 * _CHUNK_ELEMENTS


def _best_halving(program: Program) -> tuple[_Dims, Program] | None:
    """A product's operand is needed whole by its rows, and a batch's statistics by its samples."""
    long = [_long_dims(value) for value in program.outputs]
    if not all(long):
        return None
    places = (*range(min(map(len, long)) - 1), -1)
    choices = (tuple(dims[at] for dims in long) for at in places)
    plans = (_ChunkPlan(program, dims) for dims in choices)
    halves = [(plan.dims, plan.last_of(2)) for plan in plans if plan.can_be_halved()]
    best = min(halves, key=lambda half: sum(sizes(half[1])), default=None)
    return best if best and sum(sizes(best[1])) <= _WORTH_HALVING * sum(sizes(program)) else None


def first_rows(program: Program) -> Chunk:
    """The first few rows, for a close look; or all of it, if it cannot be cut."""
    plan = _ChunkPlan(program)
    if any(dim is None for _, dim in plan.outputs):
        return Chunk(program, [() for _ in program.outputs])
    wanted = -(-plan.grains * _SAMPLE_ELEMENTS // max(plan.cut_sizes))
    return plan.chunk(0, min(wanted, plan.grains))


def corner(program: Program, is_small: Callable[[Program], bool]) -> Chunk:
    """The first rows and columns of one output: halved until it is small, or has few results."""
    part = Chunk(program, [tuple(slice(0, length) for length in program.outputs[0].shape)])
    while (
        not is_small(part.program) and (output := part.program.outputs[0]).size >= 2 * _MIN_RESULTS
    ):
        dims = sorted(_long_dims(output), key=lambda dim: -output.shape[dim])
        plans = (_ChunkPlan(part.program, (dim,)) for dim in dims)
        if (plan := next((each for each in plans if each.can_be_halved()), None)) is None:
            break
        part = plan.chunk(0, plan.grains // 2)  # it starts at 0, so its windows hold in the whole
    return part


def bottlenecks(program: Program) -> list[Value]:
    """Small results of much work, which every chunk needs whole and which can be cut themselves."""
    plan = _ChunkPlan(program)
    needed_whole = {
        source: None
        for (value, _), dims in plan.input_dims.items()
        for source, dim in zip(value.node.inputs if value.node else (), dims, strict=True)
        if dim is None and source.node and source.dtype.is_floating_point
    }
    own = ((value, Program([value])) for value in needed_whole if value.size < _CHUNK_ELEMENTS)
    return [value for value, before in own if _ChunkPlan(before).count() >= _MIN_BOTTLENECK_CHUNKS]


class _ChunkPlan:
    """Each cut dimension is divided into `grains` equal parts, and a chunk takes some of them."""

    def __init__(self, program: Program, dims: _Dims | None = None) -> None:
        self.dims = dims or tuple(next(iter(_long_dims(v)), None) for v in program.outputs)
        self.outputs: list[_Cut] = list(zip(program.outputs, self.dims, strict=True))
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
            dims = input_dims(node, dim) if dim is not None else None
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

    def can_be_halved(self) -> bool:
        """Not if a huge value would be worked out whole, only to be cut."""
        both = (value for value, dims in self.needs.items() if None in dims and len(dims) > 1)
        return self.grains > 1 and all(v.size <= _MAX_CHUNK_ELEMENTS or not v.node for v in both)

    def last_of(self, count: int) -> Program:
        """No other of that many chunks is larger."""
        return self.chunk(self.grains * (count - 1) // count, self.grains).program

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
            made[value, dim] = _resized(value, parts, shape(value, dim))
        windows = [
            tuple(window(v, d) if d == dim else slice(0, n) for d, n in enumerate(v.shape))
            for v, dim in self.outputs
        ]
        return Chunk(Program([part(*cut) for cut in self.outputs]), windows)


def _long_dims(value: Value) -> list[int]:
    return [dim for dim, size in enumerate(value.shape) if size > 1 and value.size]


def input_dims(node: Node, dim: int) -> list[int | None] | None:
    """How to cut the node's inputs so as to cut its result along `dim`; None if one cannot."""
    has_one_form = len(node.outputs) == 1 or node.name in ops.SPLITS or node.name == "unbind"
    if not has_one_form or not node.inputs or not all(v.size for v in node.inputs):
        return None
    out, x, name = node.results[0], node.inputs[0], node.name
    rank = len(x.shape)
    if is_pointwise(node.op) or name in ops.ALSO_POINTWISE | ops.BROADCASTS:
        dims = [dim - len(out.shape) + len(value.shape) for value in node.inputs]
        pairs = zip(node.inputs, dims, strict=True)
        return [d if d >= 0 and value.shape[d] > 1 else None for value, d in pairs]
    if name in ops.MATMULS:
        return [None if dim == rank - 1 else dim, None if dim == rank - 2 else dim]
    if name in ops.RESHAPES:
        before = math.prod(out.shape[:dim])
        same = (d for d in range(rank) if math.prod(x.shape[:d]) == before and x.shape[d] > 1)
        return [next(same)] if any(math.prod(x.shape[:d]) == before for d in range(rank)) else None
    if name in ops.REDUCTIONS:
        reduced = node.get("dim")
        reduced = {d % rank for d in ([reduced] if isinstance(reduced, int) else reduced or ())}
        kept = [d for d in range(rank) if d not in reduced]
        return [dim if len(out.shape) == rank else kept[dim]]
    if name in ops.ALONG_ONE_DIM:
        return None if node.get("dim") % rank == dim else [dim] * len(node.inputs)
    if name in ("select", "unbind"):
        return [dim + (dim >= node.get("dim") % rank)]
    if name == "stack":
        new = node.get("dim") % (rank + 1)
        return None if dim == new else [dim - (dim > new)] * len(node.inputs)
    if name == "embedding":
        return [1, None] if dim == len(out.shape) - 1 else [None, dim]
    if name == "unfold":
        return None if dim in (node.get("dimension") % max(rank, 1), rank) else [dim]
    if name == "constant_pad_nd":  # two amounts a dimension, from the last one backward
        return None if any(node.get("pad")[2 * (rank - 1 - dim) :][:2]) else [dim]
    if name == "flip":
        return None if dim in {d % rank for d in node.get("dims")} else [dim]
    if name == "permute":
        return [node.get("dims")[dim] % rank]
    if name in ("t", "transpose"):
        a, b = (0, rank - 1) if name == "t" else (node.get("dim0") % rank, node.get("dim1") % rank)
        return [{a: b, b: a}.get(dim, dim)]
    return None


def _resized(value: Value, inputs: list[Value], shape: tuple[int, ...]) -> Value:
    """The part of `value` that has this shape, from the parts of its node's inputs."""
    whole, remaining = value.node, iter(inputs)
    assert whole is not None
    node, place = whole.copy(lambda _: next(remaining)), whole.outputs.index(value)
    if whole.name == "expand":
        node.args = inputs[0], list(shape)
    elif whole.name in ops.RESHAPES:
        node.become(aten.reshape.default, (inputs[0], list(shape)), {})
    elif whole.name == "unbind":
        node.become(aten.select.int, (inputs[0], whole.get("dim"), place), {})
    elif whole.name in ops.SPLITS:
        dim = whole.get("dim")
        start = sum(each.shape[dim] for each in whole.results[:place])
        node.become(aten.slice.Tensor, (inputs[0], dim, start, start + value.shape[dim]), {})
    return node.add_output(shape, value.dtype)
