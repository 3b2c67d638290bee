"""All that the designed inputs tell of one matmul or sum, and the unit that would act so."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ..._analysis.error_model.noise import round_to
from ..._analysis.error_model.rules.units import Feed
from ..._analysis.error_model.simulation import simulate
from ..._core.formats import FLOAT32, Format
from ..._core.matrix_units import ARCHITECTURES, OPERANDS, ROUNDINGS, MatrixUnit
from . import accumulator, operands
from .order import Order, TermRange, find_order, with_one_order
from .subject import Subject

# Derived: a block that is added in float64 is exact for a few thousand terms this far apart, and
# so shows as one step. Only if nothing shows then are the terms set further apart.
_EXACT_BITS = 40


@dataclass(frozen=True)
class Arithmetic:
    """None stands for what the inputs could not tell."""

    subject: Subject
    is_repeatable: bool
    operands: Format | None = None
    truncates_operands: bool | None = None
    flushes_operands: bool | None = None
    flushes_results: bool | None = None
    order: Order | None = None
    visible_bits: int | None = None  # the widest accumulator that these operands can show
    sum_bits: int | None = None
    partial_sum_bits: int | None = None  # where the sums of runs are kept in fewer
    term_bits: int | None = None  # also None where a block's products are added exactly
    rounding: str | None = None
    unit: MatrixUnit | None = None
    is_reproduced: bool = False  # that unit gives the same bits on random inputs

    @property
    def architectures(self) -> list[str]:
        known = (name for name, units in ARCHITECTURES.items() if self.unit in units)
        return list(known) if self.is_reproduced else []


def examine(subject: Subject) -> Arithmetic:
    a, b = subject.random(torch.randn)
    first, *others = (subject.run(a, b).double() for _ in range(3))
    found = Arithmetic(subject, all(map(first.equal, others)))
    if (format := operands.operand_format(subject)) is None:
        return found
    feed = Feed.of(format, None)
    found = replace(
        found,
        operands=format,
        truncates_operands=operands.is_truncated(subject, format),
        flushes_operands=operands.flushes_operands(subject, feed.format),
        flushes_results=operands.flushes_results(subject, feed.format),
    )
    if (span := TermRange.of(subject, feed.format)) is None:
        return found
    found = _with_accumulator(found, span)
    units = list(_units(found, "sum" if subject.op == "sum" else feed.kind))
    same = [unit for unit in units if _reproduces(found, feed, unit)]
    return replace(found, unit=next(iter(same or units), None), is_reproduced=bool(same))


def _with_accumulator(found: Arithmetic, span: TermRange) -> Arithmetic:
    subject, order = with_one_order(found.subject, span.within(_EXACT_BITS)), None
    for each in dict.fromkeys([span.within(_EXACT_BITS), span]) if found.is_repeatable else ():
        if order := find_order(subject, each):
            span = each
            break
    steps = accumulator.steps_of(subject, order)
    bits = accumulator.kept_bits(subject, span, steps[:3])
    found = replace(found, order=order, visible_bits=span.bits, sum_bits=bits)
    if bits is not None:
        found = replace(found, rounding=accumulator.rounding_of(subject, span, steps, bits))
    if order:
        outer = accumulator.kept_bits(subject, span, [*steps[:2], order.groups[-1][0]])
        is_narrower = outer is not None and (bits is None or outer < bits)
        found = replace(found, partial_sum_bits=outer if is_narrower else None)
    if order and order.kind == "fused":
        in_one_block = [steps[0], *order.groups[1][:2]]
        found = replace(found, term_bits=accumulator.kept_bits(subject, span, in_one_block))
    return found


def _units(found: Arithmetic, kind: str) -> Iterator[MatrixUnit]:
    """Those that agree with what was measured. The first allows the most."""
    order, bits = found.order, found.sum_bits
    rounding = (found.rounding or "").partition(",")[0]
    if (
        kind not in OPERANDS
        or not bits
        or bits > FLOAT32.fraction_bits
        or rounding not in ROUNDINGS
    ):
        return
    is_blocked = order is not None and order.kind in ("fused", "pairwise")
    block = order.block or 1 if order and is_blocked else 1
    flushes = bool(found.flushes_operands) and kind not in ("sum", "float32")
    unit = MatrixUnit(kind, block, found.term_bits, bits, rounding, flushes=flushes)
    if block < 2 or block.bit_count() != 1:
        yield unit
    elif order and order.kind == "pairwise":
        yield replace(unit, adder="pairwise")
    else:
        adders = ("fused", "staged", "even-odd") if found.term_bits else ("fused",)
        yield from (replace(unit, adder=adder) for adder in adders)


def _reproduces(found: Arithmetic, feed: Feed, unit: MatrixUnit) -> bool:
    subject, order = found.subject, found.order
    if order is None or order.lanes or order.block is None:
        return False
    for a, b in (subject.random(torch.randn), subject.cancelling()):
        observed = subject.run(a, b).double()
        if feed.passes == 1:
            a, b = (round_to(x, feed.format, bool(found.truncates_operands)) for x in (a, b))
        if order.is_reversed:
            a, b = a.flip(1), b.flip(0)
        simulated = simulate(unit, a, b, feed.format, order.run, feed.passes)
        if not round_to(simulated, subject.result_format).equal(observed):
            return False
    return True
