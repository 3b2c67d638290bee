"""What a printed number's binary digits give away.

The difference of two near floats is a whole number of their ulps. So 2.3365e-5 = 49 x 2^-21 is
49 ulp of float32 numbers near 4, or a few times that of smaller ones, by a chance that halves
with each factor of 2.
"""

import math
from typing import NamedTuple

from ..._core.formats import Format

# A number printed short matches some count of steps by chance: about 2 * count * its slack.
# These keep that chance near 1%, or else the count is unknown.
_MAX_RELATIVE_SLACK = 5e-4
_CHANCE = 0.01


class Steps(NamedTuple):
    amount: int  # odd
    size: float  # a power of two


def steps_of(value: float | None) -> Steps | None:
    """As an odd number times a power of two; None if printing has hidden that."""
    if not value or not math.isfinite(value):
        return None
    exact = _exact_steps(abs(value))
    slack = min(getattr(value, "slack", 0.0) / abs(value), _MAX_RELATIVE_SLACK)
    # Printed to float64's last digits, or short enough for float32: then nothing was cut off.
    if slack < 2.0**-50 or exact.amount < 2**24:
        return exact
    fraction, exponent = math.frexp(abs(value))
    for bits in range(1, int(math.log2(_CHANCE / slack))):
        amount = round(fraction * 2**bits)
        if abs(amount - fraction * 2**bits) <= slack * amount:
            return _exact_steps(math.ldexp(amount, min(exponent, 1023) - bits))
    return None


def _exact_steps(value: float) -> Steps:
    numerator, _ = value.as_integer_ratio()
    amount = numerator // (numerator & -numerator) if numerator else 1
    return Steps(amount, value / amount)


def significant_bits(value: complex) -> int:
    parts = (part for part in (value.real, value.imag) if part and math.isfinite(part))
    return max((_exact_steps(abs(part)).amount.bit_length() for part in parts), default=0)


def fits(value: complex, format: Format) -> bool:
    return significant_bits(value) <= format.fraction_bits + 1
