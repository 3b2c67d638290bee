"""How far rounding may move an element when the program is unknown."""

from dataclasses import dataclass

from ..._core.formats import FLOAT32, FORMATS, TF32, Format, coarsest, operand_cut
from ..._precision import Precision
from .scan import CLOSE_ULP


@dataclass(frozen=True)
class Limits:
    """Errors in ulp of `format`, the coarsest that the data or the contract brings in."""

    format: Format
    each: int  # rounding, for one element
    mean: float  # rounding, on average
    beyond: int  # more than rounding gives in any ordinary well-conditioned program


def limits_for(stored: Format, contract: Precision) -> Limits:
    # Convolution operands are left out: nothing here says that there was a convolution.
    operands = operand_cut(contract.matmul_operands, stored)
    named = (contract.accumulator, contract.intermediates)
    format = coarsest(stored, operands, *(FORMATS.get(name or "") for name in named))
    if format.fraction_bits >= FLOAT32.fraction_bits:
        # Sums are kept in the format itself. Two orders of n terms differ by about
        # 0.2 sqrt(n) ulp RMS: 32 is 6 sigma for 700 terms in a row, and 512 for 180,000.
        return Limits(format, 32, 8, 512)
    if format.is_float8 or (format == stored and contract.intermediates == "wide"):
        return Limits(format, CLOSE_ULP, 0.5, 4)  # one rounding on each side
    if format == TF32:
        # Truncation takes 0.35 eps off each operand on average. So a product comes out 0.7 eps
        # short, which is 1 ulp on average and 1.4 at most, with a store's noise on top.
        return Limits(format, 6, 1.4, 12)
    # Sums are kept wider, so only stores count. Two on each side give 2 * 0.29 = 0.58 ulp RMS:
    # 0.46 on average, and 3.5 at 6 sigma.
    return Limits(format, 4, 0.5, 8)
