"""Looser contracts. Where no fault can be reproduced, one of these may still fit the error."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..._core.formats import BFLOAT16X3, FLOAT32, TF32
from ..._program.schemas import is_pointwise
from ..._verdict import Finding
from ..error_model.estimate import Effort
from ..error_model.rules import rule_for
from ..measure.bound import Gauge
from ..measure.kinks import has_corner
from ..measure.sampling import FIRST_LANES, gauges
from .failure import Case, place
from .hypotheses import accumulators, intermediates, operands
from .likeness import looks_like

# The lanes round everywhere, and a kernel may lose precision in one place out of thousands.
_MIN_RMS = 0.02
# Under a contract that lets a third of the result be noise, anything would fit.
_MIN_SIGNAL = 3.0
# Fewer errors than this have a size but no shape, and some format fits any size.
_MIN_ELEMENTS = 4

Candidate = tuple[Finding, dict[str, Any]]


def hardware_habit(case: Case) -> Finding | None:
    """What matrix units do by default. It is biased, so it looks like a wrong factor."""
    products = case.nodes("mm", "bmm")
    format = case.storage.operand(products[0].inputs[0]) if products else FLOAT32
    if format.fraction_bits >= FLOAT32.fraction_bits:
        return None
    candidates: list[Candidate] = []
    for cause, habit, changes in (
        ("float32", "toward-zero", {"accumulator_rounding": "toward-zero"}),
        (format.name, "split-k", {"narrow_partial_sums": True}),
    ):
        facts = {"place": "accumulator", "format": cause, "habit": habit}
        finding = Finding("precision-loss", cause, "matrix_unit", facts, where=place(products))
        candidates.append((finding, changes))
    return next((finding for finding, changes in candidates if _fits(case, changes)), None)


def lower_precision(case: Case) -> Finding | None:
    if case.actual.numel() < _MIN_ELEMENTS:
        return None
    return next((finding for finding, changes in _candidates(case) if _fits(case, changes)), None)


def _candidates(case: Case) -> Iterator[Candidate]:
    nodes = case.nodes()
    yield (
        Finding("precision-loss", "flush-to-zero", "flushed_inside"),
        {"flush_to_zero": True},
    )
    if case.arithmetic is FLOAT32:
        if products := case.nodes("mm", "bmm"):
            changes = {"matmul_operands": BFLOAT16X3.name, "conv_operands": BFLOAT16X3.name}
            yield operands.finding(products, BFLOAT16X3, None), changes
        yield Finding("precision-loss", "approximate-math", "fast_math"), {"math_library": "fast"}
        # TF32 in a plain product would have left its fingerprint; in a factorisation it cannot.
        hidden = [node for node in case.program.nodes if rule_for(node).is_fallback]
        if hidden and not products:
            yield operands.finding(hidden, TF32, None), {"matmul_operands": "tf32"}
    # In float64 a bug of any size is likelier than a 16-bit step that no replay has found.
    formats = [f for f in case.narrower if case.arithmetic is FLOAT32 or f in case.formats_at_hand]
    for format in formats:
        yield intermediates.finding(nodes, format, "somewhere"), {"intermediates": format.name}
    unsimulated = [node for node in nodes if node.name not in accumulators.SIMULATED]
    if sums := [node for node in unsimulated if not is_pointwise(node.op)]:
        for format in formats:
            if accumulators.is_plausible(case, format):
                yield accumulators.finding(sums, format), {"accumulator": format.name}


def _fits(case: Case, changes: dict[str, Any]) -> bool:
    contract = replace(case.terms.contract, **changes)
    if contract == case.terms.contract:
        return False
    effort = Effort(FIRST_LANES, scouts=case.gauge.envelope.can_jump or has_corner(case.program))
    (gauge,) = gauges(case.program, replace(case.terms, contract=contract), effort)
    score = gauge.score(case.actual)
    is_sharp = math.sqrt(gauge.signal / gauge.exact.numel()) >= _MIN_SIGNAL
    if not (score.passes and score.rms_z >= _MIN_RMS and is_sharp):
        return False
    return "flush_to_zero" in changes or _has_its_shape(case, gauge, "math_library" in changes)


def _has_its_shape(case: Case, gauge: Gauge, may_be_smooth: bool) -> bool:
    z, exact = gauge.sampled(gauge.z(gauge.error(case.actual))), gauge.sampled(gauge.exact)
    if not len(gauge.lane_z):  # the output's own rounding is the only error
        return True
    return looks_like(z, gauge.lane_z, exact * 0 if may_be_smooth else exact)
