"""One side came from code that cannot be seen. The other says what it should be."""

import math
from dataclasses import replace

import torch

from ..._analysis.error_model.noise import finite
from ..._core.formats import Format, coarsest, format_of
from ..._program.queries import ends_of, values_of
from ..._verdict import Finding, Verdict
from .assessing import Hearing, PairContext, where_of
from .comparison import Comparison
from .conclusion import conclude
from .inputs import Fed, from_kernel_inputs, surely_fed
from .rulings import overruled, with_note
from .sides import Side, Traceability, holds_exactly, is_mask
from .stability import beside_conditioning, unless_stagnant

# One quick sample may understate sigma, so the reference gets a hearing only well beyond it.
_LOSSY_EXCESS = 2.0
# Typed values with fewer significant digits than this are round numbers, and meant exactly.
_MIN_DIGITS = 3
# Fewer values than this can all end at the same decimal by chance.
_TELLING_VALUES = 8
# In eps: how far the run whose values were printed may have been from this one.
_OWN_ROUNDINGS = 4


def judge_opaque(
    kernel: Side, reference: Side, comparison: Comparison, context: PairContext
) -> Verdict | None:
    """None if they differ, and the opaque part of the reference may be why."""
    fed = comparison.history.fed
    masks = [v.draw for v in reference.private if v.draw and is_mask(v.draw) and v not in fed]
    # What the kernel was handed too is an input, wherever it came from.
    unknown = [v for v in reference.private if v.role == "opaque" and v not in fed]
    kernel, reference_side, heard = _hear_kernel(kernel, reference, fed, context)
    if not heard.verdict and heard.verdict.confidence != "firm":
        sure = surely_fed(reference, fed)
        inner = values_of(reference.program) - set(ends_of(reference.program.outputs[0]))
        if any(value in fed and value not in sure for value in inner):
            again = _hear_kernel(kernel, reference, sure, context)
            kernel, reference_side, heard = (
                again if again[2].verdict else (kernel, reference_side, heard)
            )
    if not heard.verdict and unknown:
        return None
    own = heard.other_stat
    is_lossy = own is None or own.limit_ratio > _LOSSY_EXCESS
    shares_a_cast = heard.verdict.evidence["finding"] == "lossy_cast"
    second = None
    if is_lossy or shares_a_cast:
        second = unless_stagnant(
            context.hear(reference_side, kernel, reference_side), reference_side
        )
    elif heard.verdict:
        second = beside_conditioning(heard, reference_side)
    hearings = [heard, second]
    sides = [kernel, reference_side]
    if kernel.name != "actual":
        sides, hearings = sides[::-1], hearings[::-1]
    verdict = conclude(sides, hearings, comparison, opaque=kernel.name)
    if heard.verdict:
        return (
            with_note(verdict, "partly_opaque", True, side=reference_side.name)
            if unknown
            else verdict
        )
    if masks and verdict.kind == "bug":
        where = where_of(masks[0].source)
        return overruled(verdict, Finding("ill-posed", "random", "own_draws", where=where))
    if (
        own is not None
        and own.limit_ratio <= _LOSSY_EXCESS
        and (short := _too_few_digits(kernel, reference_side))
    ):
        return overruled(verdict, short)
    is_doubtful = (
        reference.traceability != Traceability.CLEAR and kernel.traceability != Traceability.NONE
    )
    if is_doubtful:
        return with_note(verdict, "own_tensors", True)
    is_in_dispute = verdict.kind == "bug" and kernel.name == "expected"
    return with_note(verdict, "expected_differs") if is_in_dispute else verdict


def _in_its_real_dtype(kernel: Side, working: Format) -> Side:
    """NumPy has no bfloat16, so such results arrive as float32."""
    dtype = getattr(torch, working.name, None)
    is_wider = kernel.tensor.is_floating_point() and kernel.format.eps < working.eps
    if dtype and is_wider and holds_exactly(kernel.tensor, dtype):
        return replace(kernel, tensor=kernel.tensor.to(dtype))
    return kernel


def _hear_kernel(
    kernel: Side, reference: Side, fed: Fed, context: PairContext
) -> tuple[Side, Side, Hearing]:
    """Also gives the two sides as they were heard."""
    reference_side, narrowed = from_kernel_inputs(reference, kernel, fed)
    working = reference_side.working
    kernel = _in_its_real_dtype(kernel, working)
    # If no call was seen, a narrow result is the only sign that the inputs were cast too.
    formats = [kernel.format] if narrowed is None else narrowed
    format = coarsest(working, *(each for each in formats if not each.is_float8))
    plain = (
        context.measure(kernel, reference_side)
        if narrowed is None and format.eps > working.eps
        else None
    )
    if format.eps <= working.eps or (plain and plain.passes):
        return kernel, reference_side, context.hear(kernel, reference_side, reference_side)
    heard = context.hear_narrowed(kernel, reference_side, format)
    verdict = with_note(heard.verdict, "narrow_inputs", side=kernel.name, dtype=format.name)
    return kernel, reference_side, replace(heard, verdict=verdict)


def _too_few_digits(golden: Side, reference_side: Side) -> Finding | None:
    """Expected values that were pasted into the test as they were printed."""
    if golden.computes or not golden.tensor.is_floating_point():
        return None
    values, format = (
        finite(golden.tensor.double()),
        coarsest(golden.format, format_of(reference_side.tensor.dtype)),
    )
    largest = float(values.abs().max())
    if not largest:
        return None
    first = _MIN_DIGITS - 1 - math.floor(math.log10(largest))
    noise = _OWN_ROUNDINGS * format.eps * largest
    for decimals in range(max(first, 1), math.floor(-math.log10(noise)) + 1):
        if (values.round(decimals=decimals) - values).abs().max() <= golden.format.eps * largest:
            reach = 0.5 * 10.0**-decimals + noise
            if not (reference_side.tensor - values).abs().max() <= reach:
                return None
            kind = "rounding" if len(values.unique()) >= _TELLING_VALUES else "undecided"
            return Finding(
                kind, None, "printed_digits", {"decimals": decimals, "side": golden.name}
            )
    return None
