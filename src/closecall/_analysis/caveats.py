"""What keeps a pass from being firm, as notes for the report."""

from collections.abc import Iterator
from typing import Any

from .._core.formats import Format
from .._program.capture.trace import Trace
from .._program.execute import widen
from . import validity
from .measure.measurement import Measurement, ResidualStats

Note = dict[str, Any]

# A plain loop over 10,000 terms loses 30 times more than a tree does, and over ten million
# terms it loses 1,000 eps.
_FAR_ABOVE_REFERENCE, _MANY_EPS = 30, 1000
# The model is that of the noisiest correct kernel, and real ones of some size stay under this.
_CROWDED_RMS, _CROWDED_ELEMENTS = 1.25, 256


def caveats(measurement: Measurement, trace: Trace) -> Iterator[Note]:
    if note := next(filter(None, _about_size(measurement)), None):
        yield note
    if ops := validity.self_checked_ops(measurement.program):
        yield {"finding": "replayed_by_itself", "ops": ops}
    if trace.reads_floats:
        yield {"finding": "reads_floats"}
    is_blank = measurement.resolution is None and measurement.config.total
    if is_blank and not any(widen(each).isfinite().any() for each in measurement.actual):
        yield {"finding": "nothing_finite"}
    if ops := validity.fallback_ops(measurement.program):
        yield {"finding": "fallback_used", "ops": ops}


def _about_size(measurement: Measurement) -> Iterator[Note | None]:
    contract = measurement.config.contract
    formats = contract.matmul_operands, contract.conv_operands, contract.accumulator
    is_declared = any(formats) or contract.intermediates not in ("narrow", "wide")
    outputs = measurement.stats, measurement.reference_stats, measurement.config.formats
    for stat, own, format in zip(*outputs, strict=True):
        if format and not is_declared and contract.math_library == "standard":
            yield _far_above(stat, own, format)
        if format and stat.rms_z > _CROWDED_RMS and stat.count >= _CROWDED_ELEMENTS:
            yield {"finding": "little_room"}


def _far_above(stat: ResidualStats, own: ResidualStats, format: Format) -> Note | None:
    times = stat.relative_error / max(own.relative_error, format.eps)
    is_large = stat.relative_error > _MANY_EPS * format.eps and times > 3
    if is_large or times > _FAR_ABOVE_REFERENCE:
        return {"finding": "far_above_reference", "times": times}
    return None
