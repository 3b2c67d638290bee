"""One side came from code that cannot be seen. The other says what it should be."""

import math
from dataclasses import replace

import torch

from ..._core.finding import Finding
from ..._core.formats import Format, coarsest, format_of
from ..._core.thresholds import CLEARLY_BEYOND
from ..._program.queries import ends_of, values_of
from ..._program.tensors import finite
from .assessing import PairContext, SideFinding, where_of
from .comparison import Comparison
from .conclusion import conclude
from .inputs import Fed, from_kernel_inputs, surely_fed
from .sides import Side, Traceability, holds_exactly, is_mask
from .stability import beside_conditioning, unless_stagnant

# Typed values with fewer significant digits than this are round numbers, and meant exactly.
_MIN_DIGITS = 3
# Fewer values than this can all end at the same decimal by chance.
_TELLING_VALUES = 8
# In eps: how far the run whose values were printed may have been from this one.
_OWN_ROUNDINGS = 4


def judge_opaque(
    kernel: Side, reference: Side, comparison: Comparison, context: PairContext
) -> Finding | None:
    """None if they differ, and the opaque part of the reference may be why."""
    fed = comparison.history.fed
    masks = [v.draw for v in reference.private if v.draw and is_mask(v.draw) and v not in fed]
    # What the kernel was handed too is an input, wherever it came from.
    unknown = [v for v in reference.private if v.role == "opaque" and v not in fed]
    kernel, cut, found = _assess_kernel(kernel, reference, fed, context)
    if not (found.passes or found.finding.firm):
        sure = surely_fed(reference, fed)
        inner = values_of(reference.program) - set(ends_of(reference.program.outputs[0]))
        if any(value in fed and value not in sure for value in inner):
            again = _assess_kernel(kernel, reference, sure, context)
            kernel, cut, found = again if again[2].passes else (kernel, cut, found)
    if not found.passes and unknown:
        return None
    is_lossy = found.other_stat is None or found.other_stat.limit_ratio > CLEARLY_BEYOND
    second = None
    if is_lossy or found.finding.message_id == "lossy_cast":
        second = unless_stagnant(context.assess(cut, kernel, cut), cut)
    elif found.passes:
        second = beside_conditioning(found, cut)
    order = 1 if kernel.name == "actual" else -1
    finding = conclude(
        [kernel, cut][::order], [found, second][::order], comparison, opaque=kernel.name
    )
    if found.passes and unknown:
        return finding.with_note("partly_opaque", casts_doubt=True, side=cut.name)
    if found.passes:
        return finding
    if masks and finding.kind == "bug":
        where = where_of(masks[0].source)
        return finding.overruled_by(Finding("ill-posed", "random", "own_draws", where=where))
    if not is_lossy and (short := _too_few_digits(kernel, cut)):
        return finding.overruled_by(short)
    if reference.traceability != Traceability.CLEAR and kernel.traceability != Traceability.NONE:
        return finding.with_note("own_tensors", casts_doubt=True)
    is_in_dispute = finding.kind == "bug" and kernel.name == "expected"
    return finding.with_note("expected_differs") if is_in_dispute else finding


def _in_its_real_dtype(kernel: Side, working: Format) -> Side:
    """NumPy has no bfloat16, so such results arrive as float32."""
    dtype = getattr(torch, working.name, None)
    is_wider = kernel.tensor.is_floating_point() and kernel.format.eps < working.eps
    if dtype and is_wider and holds_exactly(kernel.tensor, dtype):
        return replace(kernel, tensor=kernel.tensor.to(dtype))
    return kernel


def _assess_kernel(
    kernel: Side, reference: Side, fed: Fed, context: PairContext
) -> tuple[Side, Side, SideFinding]:
    """Also gives the two sides as they were assessed: the reference cut at the kernel's inputs."""
    cut, narrowed = from_kernel_inputs(reference, kernel, fed)
    kernel = _in_its_real_dtype(kernel, cut.working)
    # If no call was seen, a narrow result is the only sign that the inputs were cast too.
    formats = [kernel.format] if narrowed is None else narrowed
    format = coarsest(cut.working, *(each for each in formats if not each.is_float8))
    is_narrower = format.eps > cut.working.eps
    plain = context.measure(kernel, cut) if narrowed is None and is_narrower else None
    if not is_narrower or (plain and plain.passes):
        return kernel, cut, context.assess(kernel, cut, cut)
    found = context.assess(kernel, cut, cut, format)
    finding = found.finding.with_note("narrow_inputs", side=kernel.name, dtype=format.name)
    return kernel, cut, replace(found, finding=finding)


def _too_few_digits(golden: Side, reference: Side) -> Finding | None:
    """Expected values that were pasted into the test as they were printed."""
    if golden.computes or not golden.tensor.is_floating_point():
        return None
    values, format = (
        finite(golden.tensor.double()),
        coarsest(golden.format, format_of(reference.tensor.dtype)),
    )
    largest = float(values.abs().max())
    if not largest:
        return None
    first = _MIN_DIGITS - 1 - math.floor(math.log10(largest))
    noise = _OWN_ROUNDINGS * format.eps * largest
    for decimals in range(max(first, 1), math.floor(-math.log10(noise)) + 1):
        if (values.round(decimals=decimals) - values).abs().max() <= golden.format.eps * largest:
            reach = 0.5 * 10.0**-decimals + noise
            if not (reference.tensor - values).abs().max() <= reach:
                return None
            kind = "rounding" if len(values.unique()) >= _TELLING_VALUES else "undecided"
            return Finding(
                kind, None, "printed_digits", {"decimals": decimals, "side": golden.name}
            )
    return None
