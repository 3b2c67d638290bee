"""Concrete faults to replay. A family is a function that yields a `Hypothesis` for each place at
which its fault could be; `search` does the statistics.
"""

from collections.abc import Callable, Iterable, Iterator

from ..failure import FailedOutput, Hypothesis
from . import accumulators, constants, formulas, low_precision, mutations, terms

Families = tuple[Callable[[FailedOutput], Iterable[Hypothesis]], ...]


def _wrong_steps(failure: FailedOutput) -> Iterator[Hypothesis]:
    """One family, so that the rarer faults get only the work that the constants leave."""
    yield from constants.fitted_constants(failure)
    yield from constants.added_epsilons(failure)
    yield from mutations.structural_mutations(failure)


# The likeliest and the cheapest come first, since the work is limited.
FAMILIES: Families = (
    low_precision.narrow_operands,
    formulas.other_gelus,
    formulas.misplaced_epsilons,
    low_precision.narrow_programs,
    formulas.cancelling_formulas,
    accumulators.narrow_loops,
    accumulators.narrow_accumulators,
    terms.lost_tails,
    terms.miscounted_terms,
    low_precision.narrow_steps,
    _wrong_steps,
)
# These have no free number, and no way to mimic the rounding that a correct kernel may do. So they
# are tried on a 16-bit result that has passed, too.
UNMISTAKABLE: Families = (
    formulas.other_gelus,
    accumulators.long_narrow_accumulators,
    terms.lost_tails,
    terms.miscounted_terms,
    low_precision.steps_narrower_than_data,
)
