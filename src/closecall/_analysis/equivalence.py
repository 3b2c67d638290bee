"""Do two programs compute the same thing? If not, where do they diverge?"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.formats import FLOAT32, FLOAT64, Format, coarsest, format_of
from .._program import ops
from .._program.chunks import chunks
from .._program.execute import Override, Results, evaluate, run_exact
from .._program.ir import Node, Program, Source, Value, is_inexact
from .._program.lower import lower
from .._program.settings import replaying
from .._program.tensors import distance, finite, is_float, widen
from .error_model.assignment import constant_positions
from .error_model.noise import Sample
from .error_model.rules import is_primitive, rule_for

# Calibrated: a difference in the mathematics under this share of the one that was seen is not why
# a test failed, and not worth a verdict: an epsilon of 1e-6 for 1e-5, in bfloat16.
_NEGLIGIBLE = 1 / 64
# Calibrated: the exact replay rounds as the real run did, scaled by their eps, give or take this.
_REPLAY_MARGIN = 16
# Calibrated: constants are typed with as many digits as their dtype shows, give or take the last.
_CONSTANT_EPS = 4
# Calibrated: one draw of the constants' errors may cancel in part, and the exact replay rounds too.
_MARGIN = 8
# Budget: following every step of both programs takes as long as a replay that is not chunked.
_MAX_FOLLOWED_WORK = 2**29
# Calibrated: two steps count as equal if their sums agree this much more closely than the results
# do.
_CLOSER, _SUM_RANGE = 1e-3, (1e-13, 1e-7)
# Calibrated: a value that is that close moves by this much of a radian on the wave; a wrong one,
# anywhere.
_PHASE = 0.01


@dataclass(frozen=True)
class Equivalence:
    """The exact results of two programs with one output each, set side by side."""

    programs: tuple[Program, Program]  # lowered
    results: tuple[Tensor, Tensor]
    gap: float  # the norm of their difference
    share: float  # the same, as a share of the second result's norm
    replay_error: float  # how much of it the exact replay's own rounding may be
    is_negligible: bool  # beside the difference that was seen between the real outputs

    @classmethod
    def of(
        cls, programs: Sequence[Program], outputs: Sequence[Tensor], working: Format
    ) -> "Equivalence":
        """`outputs` are what the two really gave, working in that format."""
        with replaying():
            first, second = (lower(each, is_primitive) for each in programs)
            results = _exact_result(first), _exact_result(second)
            gap, seen, size = distance(*results), distance(*outputs), _norm(results[1])
            errors = (
                max(_norm(widen(output) - exact) / working.eps, _norm(exact))
                for output, exact in zip(outputs, results, strict=True)
                if is_float(output)
            )
            replay_error = _REPLAY_MARGIN * FLOAT64.eps * sum(errors)
        share = gap / size if size else math.inf
        is_negligible = gap < _NEGLIGIBLE * min(seen, size or seen)
        return cls((first, second), results, gap, share, replay_error, is_negligible)

    def differ(self, tables: Sequence[list[Value]], working: Format, reads_floats: bool) -> bool:
        """Beyond the rounding of their constants, and of the `tables` that only one of them has."""
        if self.gap <= self.replay_error:
            return False
        # A typed constant has float32's digits, and one read out of a tensor only that tensor's.
        constants = working if reads_floats or working is FLOAT64 else FLOAT32
        with replaying():
            moves = map(partial(_sensitivity, constants), self.programs, self.results, tables)
            return self.gap > self.replay_error + sum(moves)

    def first_divergence(self) -> list[Source | None]:
        """In each, the step after the last one that they agree on."""
        if sum(each.work for each in self.programs) > _MAX_FOLLOWED_WORK:
            return [None, None]
        closeness = min(max(_CLOSER * self.share, _SUM_RANGE[0]), _SUM_RANGE[1])
        with replaying():
            sums = [_sums(each, closeness) for each in self.programs]
        return [
            _first_diverging(program, _matched(own, others, closeness))
            for program, own, others in zip(self.programs, sums, sums[::-1], strict=True)
        ]

    def quantiser(self) -> Node | None:
        """A cast to 8 bits, if the exact results agree without all such casts."""
        casts = [n for each in self.programs for n in each.nodes if n.name == ops.QUANTISE]
        if not casts:
            return None

        def skip(node: Node, args: tuple[Any, ...], _: object) -> Results | None:
            return [args[0]] if node.name == ops.QUANTISE else None

        with replaying():
            left = distance(*(_exact_result(each, skip) for each in self.programs))
        is_all = left < _NEGLIGIBLE**2 * self.gap
        return min(casts, key=lambda node: node.source.is_declared) if is_all else None


def _norm(x: Tensor) -> float:
    return float(finite(x * 1.0).norm())


def _exact_result(program: Program, override: Override | None = None) -> Tensor:
    parts = [evaluate(chunk.program, override)[0].flatten() for chunk in chunks(program)]
    return torch.cat(parts).reshape(program.outputs[0].shape)


def _sensitivity(constants: Format, program: Program, exact: Tensor, own: list[Value]) -> float:
    """How far the exact result moves if constants, and `own` tables, were rounded otherwise."""
    if not program.outputs[0].is_float:
        return 0.0
    sample = Sample(0)
    share = _CONSTANT_EPS * constants.eps

    def nudge(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Results | None:
        inexact = [i for i in constant_positions(node) if is_inexact(args[i])]
        if not inexact or not node.results[0].is_float:
            return None
        factor = 1 + share * sample.factor(node.serial)
        return run_exact(
            node, tuple(x * factor if i in inexact else x for i, x in enumerate(args)), kwargs
        )

    given = {}
    for leaf in (each for each in own if each.is_float and each.data is not None):
        data = widen(leaf.data)  # type: ignore[arg-type]
        eps = coarsest(FLOAT64, format_of(leaf.dtype)).eps
        given[leaf] = data + sample.scatter(finite(data.abs()) * eps, data, 0)
    return _MARGIN * float(finite(evaluate(program, nudge, given)[0] - exact).norm())


@dataclass(frozen=True)
class _Sums:
    """What a step's result keeps in any layout."""

    squares: float
    # Of a wave that is fine enough to tell apart even values whose sums are fixed, as a softmax's.
    waves: float
    size: int


def _sums(program: Program, closeness: float) -> dict[Value, _Sums]:
    found = {}

    def note(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Results:
        results = run_exact(node, args, kwargs)
        for value, result in zip(node.outputs, results, strict=False):
            if value is not None and value.size:
                sizes = finite((result * 1.0).abs())
                squares = float(sizes.square().sum())
                wavelength = math.sqrt(squares / value.size) * closeness / _PHASE or 1.0
                found[value] = _Sums(squares, float((sizes / wavelength).sin_().sum()), value.size)
        return results

    evaluate(program, note)
    return found


def _matched(own: dict[Value, _Sums], others: dict[Value, _Sums], closeness: float) -> set[Value]:
    ordered = sorted(others.values(), key=lambda each: each.squares)
    squares = [each.squares for each in ordered]

    def has_twin(sums: _Sums) -> bool:
        low, high = (bisect.bisect(squares, sums.squares * (1 + s * closeness)) for s in (-1, 1))
        reach = 4 * _PHASE * sums.size**0.5  # four sigma of a sum of that many such moves
        return any(
            each.size == sums.size and abs(each.waves - sums.waves) <= reach
            for each in ordered[low:high]
        )

    return {value for value, sums in own.items() if has_twin(sums)}


def _first_diverging(program: Program, matched: set[Value]) -> Source | None:
    agreed = matched - set(program.outputs)
    for node in reversed(program.nodes):  # another route to an agreed value is no divergence
        if not agreed.isdisjoint(node.results):
            agreed.update(node.inputs)
    depth = {leaf: 0 for leaf in program.leaves if leaf.role == "input"}
    apart = []
    for node in program.nodes:
        depths = [depth[value] for value in node.inputs if value in depth]
        if not depths:
            continue
        depth |= dict.fromkeys(node.results, max(depths) + (not rule_for(node).is_exact))
        known = [depth[v] for v in node.inputs if v in depth and (v in agreed or v.node is None)]
        if agreed.isdisjoint(node.results) and len(known) == len(depths) and node.source.file:
            apart.append((max(known), -node.serial, node.source))
    return max(apart, key=lambda each: each[:2])[2] if apart else None
