"""Replay a program exactly and, in step with that, in lanes that round as the contract allows."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._core.errors import CannotFollow, TooLarge, describe
from ..._core.formats import FLOAT16, FLOAT32, TF32, Format, coarsest, finest, format_of
from ..._program.execute import Results, arguments, run, run_exact, widen
from ..._program.ir import Node, Value
from .assignment import Storage
from .counting import exact_elements
from .noise import Lane, finite, round_to, rounding
from .rules import Error, Rule, Step
from .scalars import is_exact_scaling, scalar_errors
from .ties import break_ties

Lanes = list[Tensor] | Tensor  # a tensor has them along its first dimension; see `stacked`


@dataclass
class Track:
    """One value in the exact replay and in each lane. `lanes` is None if they all agree."""

    exact: Tensor
    lanes: Lanes | None = None
    is_rounded: bool = False  # whether it may lie between the numbers of its dtype
    can_jump: bool = False
    is_count: bool = False  # see `counting`
    variance: Tensor | None = None  # of errors that are in no lane yet; see `quick`

    def lane(self, index: int) -> Tensor:
        return self.exact if self.lanes is None else self.lanes[index]


class Replay:
    thorough = True

    def __init__(
        self, storage: Storage, lanes: Sequence[Lane], given: Mapping[Value, Tensor]
    ) -> None:
        """`given` holds other data for any of the program's leaves."""
        self.program, self.contract, self.storage = storage.program, storage.contract, storage
        self.lanes, self._given = tuple(lanes), given
        self._live: dict[Value, Track] = {}
        self._sites = itertools.count()

    def outputs(self) -> list[Track]:
        for node in self.program.nodes:
            try:
                self._advance(node)
            except TooLarge:
                raise
            except (RuntimeError, IndexError, TypeError, ValueError) as error:
                reason = f"its rounding could not be modelled ({describe(error)})"
                raise CannotFollow(reason, node.source.op) from error
            for value in self.program.last_uses[node]:
                del self._live[value]
        return [self._track(value) for value in self.program.outputs]

    def _track(self, value: Value) -> Track:
        if value not in self._live:
            assert value.data is not None
            track = self._live[value] = Track(widen(self._given.get(value, value.data)))
            self._add(track, Error(self._flushed(value, track.exact)))
        return self._live[value]

    def _advance(self, node: Node) -> None:
        rule, inputs = self.storage.rules[node], [self._track(value) for value in node.inputs]
        args, kwargs = arguments(node, lambda value: self._live[value].exact)
        exact = run_exact(node, args, kwargs)
        pairs = zip(node.outputs, exact, strict=False)
        results = {index: (v, y) for index, (v, y) in enumerate(pairs) if v is not None}
        errors = {
            index: rule.model(self._step(node, args, kwargs, value, y))
            for index, (value, y) in results.items()
            if rule.model
            and y.numel()
            and (value.is_float or rule.is_fallback)
            and not is_exact_scaling(node)
        }
        floats = [value for value in (*node.results, *node.inputs) if value.is_float]
        scalars = scalar_errors(node, rule, self.storage.inside(floats[0])) if floats else {}
        shaken = max((error.inputs for error in errors.values()), key=len, default={})
        shaken = {at: finite(sigma) for at, sigma in shaken.items()} if self.thorough else shaken
        is_noisy = bool(scalars or shaken) or any(each.lanes is not None for each in inputs)
        lanes = None
        if is_noisy or rule.ties == "always":
            lanes = self._run_lanes(
                node, rule, exact, shaken, scalars, self._new_sites(len(inputs) + 1)
            )
        is_rounded = bool(scalars) or not rule.is_exact or any(each.is_rounded for each in inputs)
        from_counts = all(self._live[each].is_count for each in node.inputs if each.is_float)
        for index, (value, y) in results.items():
            self._live[value] = Track(
                y,
                lanes[index] if lanes else None,
                is_rounded and node.name != "closecall::quantise",
                (rule.jumps and lanes is not None) or any(each.can_jump for each in inputs),
            )
            if value.is_float:
                self._round(value, errors.get(index, Error()), from_counts)

    def _round(self, value: Value, error: Error, from_counts: bool) -> None:
        node, track = value.node, self._live[value]
        assert node is not None
        moves_only, format = self.storage.rules[node].is_exact, self.storage.stored(value)
        counts = exact_elements(node, moves_only, from_counts, track.exact, format)
        track.is_count = counts is not None and bool(counts.all())
        if not (moves_only or track.is_count):
            error = self._with_store(value, track, error)
            if counts is not None and error.scattered is not None:
                error.scattered = error.scattered * ~counts
            self._add(track, error)

    def _step(self, node: Node, args: Any, kwargs: Any, value: Value, result: Tensor) -> Step:
        floats = [each for each in node.inputs if each.is_float]
        like = value if value.is_float or not floats else floats[0]
        return Step(
            node,
            self.program,
            args,
            kwargs,
            [self._live[each].exact for each in node.inputs],
            result,
            self.contract,
            self.storage.arithmetic(like),
            self.storage.inside(like),
            finest(*map(self.storage.operand, floats or [like])),
            self.thorough,
        )

    def _run_lanes(
        self,
        node: Node,
        rule: Rule,
        exact: Results,
        shaken: dict[int, Tensor],
        scalars: dict[int, Any],
        sites: list[int],
    ) -> list[Lanes]:
        """For each of the node's outputs. There is a site for each input, and one for the op."""
        tracks = [self._live[value] for value in node.inputs]

        def inputs(index: int) -> list[Tensor]:
            return [
                self._shaken(track, index, shaken[at], sites[at])
                if at in shaken
                else track.lane(index)
                for at, track in enumerate(tracks)
            ]

        given = map(inputs, range(len(self.lanes)))
        return self._run_each(node, rule, exact, given, scalars, sites[-1])

    def _run_each(
        self,
        node: Node,
        rule: Rule,
        exact: Results,
        given: Iterable[list[Tensor]],
        scalars: dict[int, Any],
        site: int,
    ) -> list[Lanes]:
        found = []
        for lane, inputs in zip(self.lanes, given, strict=True):
            is_tie_wanted = node.name in ("eq", "ne") and lane.seed % 2
            remaining = iter(self._as_stored(node) if is_tie_wanted else inputs)
            args, kwargs = arguments(node, lambda _: next(remaining))  # noqa: B023
            if scalars:
                factor = lane.factor(site)
                args = tuple(
                    x + factor * scalars[i] if i in scalars else x for i, x in enumerate(args)
                )
            try:
                results = self._run_in_lane(node, rule, args, kwargs, exact, lane.salt(site))
            except TooLarge:
                raise
            except (RuntimeError, IndexError, ValueError):  # say, a matrix made singular
                results = [_failed(result) for result in exact]
            found.append([_same_shape(*pair) for pair in zip(results, exact, strict=False)])
        return list(map(list, zip(*found, strict=True)))

    def _run_in_lane(
        self, node: Node, rule: Rule, args: Any, kwargs: Any, exact: Results, salt: int
    ) -> Results:
        results = run(node, args, kwargs)
        return break_ties(node, args, kwargs, results, salt) if rule.ties else results

    def _as_stored(self, node: Node) -> list[Tensor]:
        """Noise never makes two values equal, but rounding does."""
        tracks = [self._live[value] for value in node.inputs]
        return [
            round_to(track.exact, self.storage.stored(value)) if value.is_float else track.exact
            for value, track in zip(node.inputs, tracks, strict=True)
        ]

    def _with_store(self, value: Value, track: Track, error: Error) -> Error:
        y = track.exact
        relative = finite(y.abs()).mul_(error.relative) if error.relative else None
        for sigma in (relative, self._store(value, track), self._flushed(value, y)):
            if sigma is not None:
                error.scattered = sigma if error.scattered is None else sigma.hypot(error.scattered)
        return error

    def _is_stored(self, value: Value) -> bool:
        """Whether writing the result of arithmetic on data rounds it."""
        node, format = value.node, self.storage.stored(value)
        assert node is not None
        if self.storage.is_rounded_by_output(value) or node.name == "closecall::allow":
            return False
        return not (is_exact_scaling(node) and format.min_exponent <= FLOAT32.min_exponent)

    def _store(self, value: Value, track: Track) -> Tensor | None:
        node, format, y = value.node, self.storage.stored(value), track.exact
        assert node is not None
        if not self._is_stored(value):
            return None
        if node.name == "_to_copy":
            return self._cast(node.inputs[0], track, format)
        is_table = track.lanes is None and not self.storage.is_from_data(value)
        # Any result lies on float64's grid, so only a short one is known to be exact.
        is_exact = is_table and round_to(y, coarsest(format, FLOAT32)).equal(y)
        # Where the reference upcasts, a kernel may keep float16's digits, but not lose range.
        has_range = format is FLOAT16 and format_of(value.dtype) is not FLOAT16
        return None if is_exact else rounding(y, TF32 if has_range else format)

    def _cast(self, source: Value, track: Track, format: Format) -> Tensor | None:
        if source.is_float and coarsest(self.storage.stored(source), format) != format:
            return None
        if track.lanes is not None:
            return None if self.storage.stored(source) == format else rounding(track.exact, format)
        lost = finite(round_to(track.exact, format) - track.exact).abs()
        return lost if lost.any() else None

    def _flushed(self, value: Value, y: Tensor) -> Tensor | None:
        format = format_of(value.dtype)
        if not (self.contract.flush_to_zero and format):
            return None
        lost = torch.where(y.abs() < format.tiny, y.abs(), 0)
        return lost if lost.any() else None

    def _add(self, track: Track, error: Error) -> None:
        if error.shrink or any(e is not None for e in (error.scattered, error.shared, error.walk)):
            track.lanes = self._add_to_lanes(track, error, self._new_sites(3))

    def _new_sites(self, count: int) -> list[int]:
        return list(itertools.islice(self._sites, count))

    def _add_to_lanes(self, track: Track, error: Error, sites: list[int]) -> Lanes:
        first, second, third = sites
        lanes = []
        for index, lane in enumerate(self.lanes):
            values = track.lane(index)
            if error.scattered is not None:
                values = self._shaken(track, index, error.scattered, first)
            if error.shared is not None:
                values = values.add(error.shared, alpha=lane.factor(second))
            if error.walk is not None:
                steps = lane.scatter(error.walk[0], track.exact, third)
                values = values.add(steps.cumsum(error.walk[1]), alpha=lane.gain)
            if error.shrink:
                values = values * (1 + error.shrink * lane.factor(-1))
            lanes.append(values)
        return lanes

    def _shaken(self, track: Track, index: int, sigma: Tensor, site: int) -> Tensor:
        """One lane of `track`, with noise of RMS `sigma`."""
        lane = self.lanes[index]
        noise = lane.scatter(sigma, track.exact, site)
        return torch.add(track.lane(index), noise, alpha=lane.gain, out=noise)


def _failed(exact: Any) -> Any:
    is_float = isinstance(exact, Tensor) and (exact.is_floating_point() or exact.is_complex())
    return torch.full_like(exact, math.nan) if is_float else exact


def _same_shape(result: Any, exact: Any) -> Any:
    is_odd = isinstance(exact, Tensor) and result.shape != exact.shape
    return _failed(exact) if is_odd else result
