"""The thresholds that several parts of the method share. The others stand beside their one use.

A number that can change a verdict has a comment that starts with where it came from:

    Derived     from a format or a stated error rate, by the reasoning that the comment gives
    Cited       from a named source
    Calibrated  chosen on examples; `benchmarks/sensitivity.py` shows what each one moves
    Budget      a limit on time or memory, past which less is looked at
"""

# Calibrated: a replay that leaves under this share of an error's norm has 91% of its energy.
MAX_RESIDUAL = 0.3
# Calibrated: two draws of one fault, or two orders of one sum, differ in size by less than this.
SAME_SIZE = 2.5
# Calibrated: one quick sample may understate sigma, but not so far as to double the limit.
CLEARLY_BEYOND = 2.0
# Calibrated: a check that would not see a result off by this share of itself means nothing.
LOW_RESOLUTION = 0.5


def explains(residual: float, error: float = 1.0) -> bool:
    """Whether a fault accounts for an error, given the norm of what its replay leaves over."""
    return residual < MAX_RESIDUAL * error


def is_clearly_larger(size: float, other: float) -> bool:
    """Whether one error is too large to be another draw of the other. NaN is."""
    return not size <= SAME_SIZE * other
