"""What becomes of the operands: how many bits they keep, and whether subnormal ones survive."""

from dataclasses import replace

from ..._core.formats import BFLOAT16, BFLOAT16X3, FLOAT16, FLOAT32, TF32, TF32X3, Format
from .subject import Factors, Subject

# Derived: far beyond float16's range, and well within that of TF32.
_BEYOND_FLOAT16 = 2.0**20


def operand_format(subject: Subject) -> Format | None:
    """(1 + 2^-p) * 1 - 1 is 2^-p while operands keep p bits. None if even one bit is lost."""
    own = subject.format
    steps = [2.0**-p for p in range(1, own.fraction_bits + 1)]
    lefts: list[Factors] = [{0: (1 + x, 1.0), 1: (-1.0, 1.0)} for x in steps]
    rights: list[Factors] = [{0: (1.0, 1 + x), 1: (-1.0, 1.0)} for x in steps]
    sides = [lefts] if subject.op == "sum" else [lefts, rights]
    bits = min(_kept(subject, steps, side) for side in sides)
    if bits == own.fraction_bits:
        return _in_passes(subject) if own is FLOAT32 and subject.op != "sum" else own
    if bits == TF32.fraction_bits:
        large = _BEYOND_FLOAT16
        (found,) = subject.dots([{0: (large, 1.0), 1: (-large, 1.0), 2: (1.0, 1.0)}])
        return TF32 if found in (0, 1) else FLOAT16
    known = {each.fraction_bits: each for each in (FLOAT32, BFLOAT16)}
    return known.get(bits, replace(own, name=f"{bits} bits", fraction_bits=bits)) if bits else None


def _kept(subject: Subject, due: list[float], experiments: list[Factors]) -> int:
    """How many in a row give what is due."""
    found = subject.dots(experiments)
    return next(
        (n for n, pair in enumerate(zip(found, due, strict=True)) if pair[0] != pair[1]), len(due)
    )


def _in_passes(subject: Subject) -> Format:
    """Three passes leave out the product of the low parts, the last term of (1 + 2^-p)^2."""
    steps = [2.0**-p for p in range(1, TF32.fraction_bits + 2)]
    squares: list[Factors] = [{0: (1 + x, 1 + x), 1: (-1 - 2 * x, 1.0)} for x in steps]
    high_bits = _kept(subject, [x * x for x in steps], squares)
    return {BFLOAT16.fraction_bits: BFLOAT16X3, TF32.fraction_bits: TF32X3}.get(high_bits, FLOAT32)


def is_truncated(subject: Subject, format: Format) -> bool | None:
    """Whether three quarters of an ulp are dropped. None where operands are not cut, or unknown."""
    if format in (TF32X3, BFLOAT16X3) or format.fraction_bits + 2 > subject.format.fraction_bits:
        return None
    (found,) = subject.dots([{0: (1 + 0.75 * format.eps, 1.0), 1: (-1.0, 1.0)}])
    return {0.0: True, format.eps: False}.get(found)


def flushes_operands(subject: Subject, format: Format) -> bool | None:
    subnormal = max(format.tiny, subject.format.tiny) / 2
    gain = 1.0 if subject.op == "sum" else 1 / (4 * subnormal)  # so that the product is normal
    return _is_lost(subject, subnormal, gain)


def flushes_results(subject: Subject, format: Format) -> bool | None:
    """None if no product of normal operands is subnormal in the result's dtype."""
    subnormal = subject.result_format.tiny / 2
    if subject.op == "sum":
        least = 2 * subnormal
        if format.tiny > least:
            return None
        (found,) = subject.sums([{0: 1.5 * least, 1: -least}])
        return {0.0: True, subnormal: False}.get(found)
    x, y = subject.factors(subnormal)
    return _is_lost(subject, x, y) if min(x, y) >= format.tiny else None


def _is_lost(subject: Subject, x: float, y: float) -> bool | None:
    if x * y < subject.result_format.tiny * subject.result_format.eps:
        return None
    pairs = [(x, y)] if subject.op == "sum" else [(x, y), (y, x)]
    found = subject.dots([{0: pair} for pair in pairs])
    return 0 in found if set(found) <= {0, x * y} else None
