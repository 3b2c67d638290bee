"""Whether a result that is beyond its bound is enough to accuse a kernel, in a search.

The example is judged as `judge` would, at its odds. Every other input must fail by twice the
limit. That limit is over four sigma, so chance adds nothing, however many inputs are tried. What
is left is the error model's own roughness on unusual values, and the rules here guard against it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..._analysis.measure.measurement import Measurement
from ..._core.thresholds import CLEARLY_BEYOND, is_clearly_larger
from ..._program.execute import evaluate
from ..._program.ir import Program
from ..._program.settings import replaying
from ..._program.tensors import finite, norm, rms, widen

# Calibrated: on hard values a correct kernel's largest error is up to some 4 times that of the
# reference's own run, or of one eps of the largest result. At twice that, any test sees it.
STARK = 8.0
# Derived: far below any format's spacing but float64's, and far above that.
_NUDGE = 2.0**-36
# Calibrated: as shares of the jumps' norm. A sum of terms of either sign is about as large as that
# norm, and is under a millionth of it only if they cancel by design.
_KEPT_SUM, _LOST_SUM = 1e-6, 0.05


def clear_failures(measurement: Measurement) -> list[int]:
    """The outputs that are well beyond the limit, and well beyond the reference's own run."""
    pairs = enumerate(zip(measurement.stats, measurement.reference_stats, strict=True))
    return [
        index
        for index, (stat, own) in pairs
        if stat.limit_ratio > CLEARLY_BEYOND
        if own.limit_ratio <= 1 or is_clearly_larger(stat.error_norm, own.error_norm)
    ]


def starkness(measurement: Measurement, index: int) -> float:
    """Its largest error, over the reference's, one eps of the largest result or a subnormal."""
    assert measurement.reference_output is not None
    error = own = size = 0.0
    with replaying():
        for window, piece in measurement.pieces(index):
            theirs = (widen(measurement.reference_output[index][window]) * 1.0).numpy()
            with np.errstate(invalid="ignore"):
                own = max(own, _largest(theirs - piece.expected))
            size = max(size, _largest(piece.expected))
            error = max(error, float(np.abs(piece.error).max(initial=0)))
    format = measurement.config.formats[index]
    unit = max(own, measurement.coarsest.eps * size, format.tiny) if format else 0.0
    return error / unit if unit else math.inf


def _largest(values: np.ndarray) -> float:
    sizes = np.abs(values)
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def is_on_a_kink(measurement: Measurement, index: int) -> bool:
    """Whether the least change of the inputs moves a gradient by as much as the kernel is off.

    At a tie for a maximum, or at the corner of a ReLU, several gradients are right.
    """
    program = Program([measurement.program.outputs[index]])
    generator = torch.Generator().manual_seed(0)

    def nudge(x: Tensor) -> Tensor:
        noise = torch.randn(x.shape, generator=generator)
        return noise * _NUDGE * (finite(x.abs()) + (rms(finite(x)) or 1))

    with replaying():
        leaves = (leaf for leaf in program.leaves if leaf.is_float and leaf.role == "input")
        given = {leaf: widen(leaf.data) for leaf in leaves if leaf.data is not None}
        nudges = {leaf: nudge(x) for leaf, x in given.items()}
        (exact,) = evaluate(program)
        sides = ({leaf: x + sign * nudges[leaf] for leaf, x in given.items()} for sign in (1, -1))
        jumps = [finite(evaluate(program, given=side)[0] - exact) for side in sides]
        error = widen(measurement.actual[index]) - exact
    stat, jump = measurement.stats[index], sum(map(norm, jumps))
    if not math.isfinite(stat.error_norm) or is_clearly_larger(stat.error_norm, jump):
        return False
    # However it is shared among the ties for a maximum, a gradient keeps its sum.
    keeps_sum = all(abs(complex(each.sum())) < _KEPT_SUM * jump for each in jumps)
    noise = STARK * measurement.coarsest.eps * stat.norm
    return not keeps_sum or abs(complex(finite(error).sum())) <= max(noise, _LOST_SUM * jump)
