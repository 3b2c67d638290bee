"""After a mismatch: which input, which of its elements, and in what pattern."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ..._arrays.compare import location
from ..._arrays.compare.difference import Difference
from ..._arrays.compare.relations import find_relation
from ..._core.finding import Finding, Ranges, Where
from ..._program.tensors import norm, rms
from .probes import Probe, Prober, Projection, only
from .space import TensorSpec, bisect, index_in, part_of

# Budget: each number costs some thirty runs of the function. Beyond this many, a sample stands in.
_MAX_WHOLE, _SAMPLED = 72, 16
# Calibrated: a projection's error bound is about this many times its RMS error.
_SIGMAS_PER_BOUND = 4.0
# Calibrated: a fit means something only if the error bounds are under this share of the slopes.
_SHARP = 0.1


class MismatchSearch:
    def __init__(self, prober: Prober, probe: Probe) -> None:
        self.prober, self.probe, self.weights = prober, probe, probe.worst.weights
        self._analytic_by_weights: dict[int, Tensor] = {}
        inputs = prober.order.inputs
        moved = [
            s for s in inputs.spans if s and s.start < probe.span.stop and s.stop > probe.span.start
        ]

        def limit_ratio(some: range) -> float:
            return self._limit_ratio(range(moved[some[0]].start, moved[some[-1]].stop))

        worst = bisect(range(len(moved)), lambda *halves: max(halves, key=limit_ratio))
        self.spec, self.span = inputs.owner(moved[worst].start)

    def _read(self, direction: Tensor, *weightings: Tensor) -> list[Projection]:
        found = self.prober.slope(direction, self.probe.noise)
        return [
            self.prober.read(direction, found, w, analytic=self._analytic(w)) for w in weightings
        ]

    def _analytic(self, weights: Tensor) -> Tensor | None:
        """A reverse-mode derivative serves every direction, so it is worked out once."""
        if self.prober.order.is_reverse and id(weights) not in self._analytic_by_weights:
            self._analytic_by_weights[id(weights)] = self.prober.analytic_derivative(
                self.prober.x, weights
            )
        return self._analytic_by_weights.get(id(weights))

    def _limit_ratio(self, span: range) -> float:
        return self.prober.limit_ratio_within(self.probe, span, self._analytic(self.weights))

    def finding(self) -> Finding:
        is_whole = len(self.span) <= _MAX_WHOLE
        elements = list(range(len(self.span) // self.spec.parts)) if is_whole else self._sample()
        differences = self._differences(elements, is_whole)
        difference = differences[-1]
        figures = difference.figures
        pattern = self._pattern(differences, is_whole)
        ranges = difference.ranges
        if not is_whole:
            pattern = pattern or self._place(elements, difference)
            ranges = _ranges(self.spec, elements[0], elements[-1])
            # Only a sample of the whole gradient says how far off that is.
            is_fair = not self._is_spot_check and self._fails_all_over
            kept = ("worst", "relative_error") if is_fair else ("worst",)
            figures = {name: figures[name] for name in kept} | {"sampled": len(elements)}
            if worst := figures["worst"]:
                worst["index"] = index_in(self.spec, elements[worst["index"][0]] * self.spec.parts)
        facts: dict[str, Any] = {"input": self.spec.name, **figures}
        if pattern:
            facts["pattern"] = {"finding": pattern.message_id, **pattern.facts}
        where = Where(output=self.spec.name, ranges=ranges)
        is_firm = bool((difference.z > 2 * difference.limit).any())
        cause = pattern.cause if pattern else None
        return Finding("bug", cause, "wrong_gradient", facts, is_firm, where)

    def _sample(self) -> list[int]:
        """The first and the last wrong element, and some between."""
        total = len(self.span) // self.spec.parts
        if self._is_spot_check:
            ends = [(self.probe.span[i] - self.span.start) // self.spec.parts for i in (0, -1)]
            return _spaced(*ends)
        if self._fails_all_over:
            return _spaced(0, total - 1)
        first = bisect(self.span, self._if_wrong)
        last = bisect(self.span, lambda left, right: self._if_wrong(right, left))
        ends = [(each - self.span.start) // self.spec.parts for each in (first, last)]
        return _spaced(*ends)

    def _if_wrong(self, preferred: range, other: range) -> range:
        limit_ratio = self._limit_ratio(preferred)
        return preferred if limit_ratio > 1 or limit_ratio > self._limit_ratio(other) else other

    def _differences(self, elements: list[int], is_whole: bool) -> list[Difference]:
        """Under real weights too, since only they show a missing conjugate for what it is."""
        outputs, parts = self.prober.order.outputs, self.spec.parts
        real = outputs.pack([each.real for each in outputs.wide(self.weights)])
        self._weightings = [self.weights] if real.equal(self.weights) else [real, self.weights]
        positions = [self.span[each * parts + part] for each in elements for part in range(parts)]
        scale = self.prober.scale(is_relative=False)
        table = [self._read(only(scale, range(at, at + 1)), *self._weightings) for at in positions]
        spec = self.spec if is_whole else replace(self.spec, shape=(len(elements),))

        def gradient(column: int, field: str) -> Any:
            numbers = scale.new_tensor([getattr(row[column], field) for row in table])
            return spec.shaped((numbers / scale[positions]).nan_to_num(0.0)).numpy()

        return [
            Difference(
                gradient(column, "analytic"),
                gradient(column, "numerical"),
                np.abs(gradient(column, "error_bound")) / _SIGMAS_PER_BOUND,
                _SIGMAS_PER_BOUND,
                spec.format,
            )
            for column in range(len(self._weightings))
        ]

    def _pattern(self, differences: list[Difference], is_whole: bool) -> Finding | None:
        difference = differences[-1]
        if self._is_spot_check and not is_whole:
            is_one = len(self.probe.span) <= self.spec.parts
            return Finding("bug", "element" if is_one else "row", "wrong_spot")
        if not difference.actual.any() and (is_whole or self._is_analytic_zero()):
            return Finding("bug", "zero-gradient", "zero_gradient")
        is_partial = not is_whole and not self._fails_all_over
        relations = (find_relation(each) for each in differences if not is_partial)
        found = next(filter(None, relations), None) or self._transposed()
        return found or (location.locate(difference) if is_whole else None)

    @property
    def _is_spot_check(self) -> bool:
        """Whether the probe moved only a suspect element or row, and so knows of no others."""
        return len(self.probe.span) < len(self.span)

    def _is_analytic_zero(self) -> bool:
        return not self._read(only(self.probe.direction, self.span), self.weights)[0].analytic

    @cached_property
    def _fails_all_over(self) -> bool:
        size = len(self.span) // _SAMPLED
        parts = (self.span[start:][:size] for start in (0, len(self.span) // 2, -size))
        return all(self._limit_ratio(part) > 1 for part in parts)

    def _transposed(self) -> Finding | None:
        """Whether the backward gives the transpose of a square Jacobian."""
        prober = self.prober
        if len(self.span) != prober.order.outputs.size or not prober.order.is_reverse:
            return None
        direction, found = prober.slope_within(self.probe, self.span)
        analytic = part_of(
            prober.analytic_derivative(prober.x, part_of(direction, self.span)), self.span
        )
        allowed = _SIGMAS_PER_BOUND * (found.error + prober.analytic_error * rms(analytic))
        is_sharp = norm(allowed) < _SHARP * norm(found.value)
        if not is_sharp or ((analytic - found.value).abs() > allowed).any():
            return None
        return Finding("bug", "layout", "transposed_jacobian")

    def _place(self, elements: list[int], difference: Difference) -> Finding | None:
        first, last, total = elements[0], elements[-1], len(self.span) // self.spec.parts
        facts = {"first": first, "last": last, "is_flat": len(self.spec.shape) > 1}
        if first == last:
            where = {"amount": 1, "indices": [index_in(self.spec, first * self.spec.parts)]}
            return Finding("bug", "element", "wrong_elements", where)
        if last - first >= total / 2 or difference.wrong.mean() < 1 / 2:
            return None
        return Finding("bug", "tail" if last == total - 1 else "block", "wrong_stretch", facts)


def _spaced(first: int, last: int) -> list[int]:
    return sorted(set(np.linspace(first, last, _SAMPLED).round().astype(int).tolist()))


def _ranges(spec: TensorSpec, first: int, last: int) -> Ranges:
    """The box around a stretch of elements in row-major order."""
    ends = (index_in(spec, each * spec.parts) for each in (first, last))
    ranges: list[tuple[int, int]] = []
    for low, high, size in zip(*ends, spec.shape, strict=True):
        ranges.append((low, high) if all(a == b for a, b in ranges) else (0, size - 1))
    return tuple(ranges)
