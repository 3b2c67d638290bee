"""Why an output failed. The stronger the kind of evidence, the earlier it is asked."""

from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum, auto
from functools import cache

from ..._arrays.compare import location, values
from ..._arrays.compare.difference import Difference
from ..._arrays.compare.relations import find_relation
from ..._arrays.compare.values import cutoff
from ..._core.finding import Finding, Where
from ..._core.formats import FLOAT32
from ..._precision import Precision
from ..._program.ir import Program
from ..measure.measurement import Measurement
from . import legal_roundings, looser_contracts, signatures
from .failure import FailedOutput
from .hypotheses import UNMISTAKABLE, constants, low_precision
from .search import HypothesisSearch

# Calibrated: the error bound is a model. An error this little beyond it, with no pattern, proves
# nothing.
_MARGINAL = 1.25
# Calibrated: lost precision that is seen at all spoils more than one element in twenty.
_CONFINED_SHARE = 0.05
# Budget: a search for relations takes over 100 bytes an element.
_MAX_RELATED = 2**20
# Calibrated: misplaced values that are unrelated to the right ones are off by 140%.
_SCRAMBLED = 0.3
# A factor, a sign or an offset on the whole output may say the same as these, and more plainly.
_WRONG_STEPS = ("wrong_constant", "added_epsilon", "skipped_step", "stops_early", "swapped_values")


class _Rank(IntEnum):
    """Kinds of evidence, the strongest first. Within one, the order is that of the table."""

    PLAIN = auto()  # to be seen in the values themselves
    REPLAYED = auto()  # a concrete fault gives this very output
    FITTED = auto()  # with a free number, or only in part
    ALIKE = auto()  # it has the size and the shape of the error
    SIZE_ALONE = auto()


def diagnose(measurement: Measurement, index: int, difference: Difference) -> Finding:
    output, actual = measurement.program.outputs[index], measurement.actual[index]
    if finding := signatures.wrong_choice(output, actual, measurement.config):
        return finding
    place = location.locate(difference)
    if difference.format is None:
        found = values.gross(difference) or find_relation(difference) or place
        return found or _unexplained(difference, "wrong_integers")
    found = _explain(_failed_output(measurement, index, measurement.contract), difference, place)
    if found is None and measurement.stats[index].limit_ratio < _MARGINAL:
        return Finding("undecided", None, "marginal")
    return found or _unexplained(difference, "unexplained")


def reproduced_fault(sharper: Measurement, contract: Precision) -> Finding | None:
    """A fault that `contract` forbids and that gives the very output, although it is so small."""
    failure = _failed_output(sharper, sharper.worst_output, contract)
    match = HypothesisSearch(failure, UNMISTAKABLE).match()
    return match if match and match.firm and not legal_roundings.gives_the_error(failure) else None


def _failed_output(measurement: Measurement, index: int, contract: Precision) -> FailedOutput:
    chunk, bound = measurement.worst[index]
    return FailedOutput(
        Program([chunk.program.outputs[index]]),
        chunk.take(measurement.actual)[index],
        bound,
        replace(measurement.config, formats=[bound.format], contract=contract),
    )


def _explain(
    failure: FailedOutput, difference: Difference, place: Finding | None
) -> Finding | None:
    fits = cache(lambda: HypothesisSearch(failure))
    # In 16 bits, narrow accumulators and small bugs also come to a few ulp, and are likelier.
    is_half = difference.format is not None and difference.format.is_half
    explanations: list[tuple[_Rank, Callable[[], Finding | None]]] = [
        (_Rank.PLAIN, lambda: values.flushed(difference)),
        (_Rank.PLAIN, lambda: signatures.out_of_range(failure)),
        (_Rank.PLAIN, lambda: values.gross(difference)),
        (_Rank.PLAIN, lambda: cutoff(difference)),
        (_Rank.PLAIN, lambda: signatures.truncated_store(failure)),
        (_Rank.REPLAYED, lambda: _unless_fitted(fits().match())),
        (_Rank.FITTED, lambda: values.narrow_grid(difference)),
        (_Rank.FITTED, lambda: looser_contracts.matrix_unit_rounding(failure)),
        (_Rank.FITTED, lambda: _plainer(failure, fits().match(), _relation(difference, failure))),
        (_Rank.FITTED, lambda: fits().partial_match()),
        (_Rank.ALIKE, lambda: fits().lookalike()),
        (_Rank.SIZE_ALONE, lambda: looser_contracts.lower_precision(failure)),
        (_Rank.SIZE_ALONE if is_half else _Rank.FITTED, lambda: signatures.other_algebra(failure)),
        (_rank_of_place(place, difference), lambda: place),
    ]
    ranked = sorted(explanations, key=lambda entry: entry[0])
    return next(filter(None, (explain() for _, explain in ranked)), None)


def _rank_of_place(place: Finding | None, difference: Difference) -> _Rank:
    if place is None or place.firm:
        return _Rank.PLAIN
    return _Rank.FITTED if difference.wrong_share < _CONFINED_SHARE else _Rank.ALIKE


def _unless_fitted(match: Finding | None) -> Finding | None:
    return None if match and match.message_id in _WRONG_STEPS else match


def _relation(difference: Difference, failure: FailedOutput) -> Finding | None:
    """Of a large output, evenly spaced elements will do, unless it could be a wrong layout."""
    step = difference.actual.size // _MAX_RELATED | 1
    if step > 1 and failure.relative_error <= _SCRAMBLED:
        whole = difference.actual, difference.expected, difference.sigma
        actual, expected, sigma = (each.ravel()[::step] for each in whole)
        difference = replace(difference, actual=actual, expected=expected, sigma=sigma)
    return find_relation(difference)


def _plainer(
    failure: FailedOutput, step: Finding | None, relation: Finding | None
) -> Finding | None:
    """A factor on the whole output says most plainly what a factor on one step does."""
    if relation is None or (step and step.facts.get("due") is not None and not relation.firm):
        return step
    if relation.cause == "scale" and constants.is_float32_rounding(
        failure, relation.facts["factor"]
    ):
        return low_precision.intermediate_finding([], FLOAT32, "factor")
    return relation


def _unexplained(difference: Difference, message_id: str) -> Finding:
    where = Where(ranges=difference.ranges)
    return Finding("bug", None, message_id, firm=message_id == "wrong_integers", where=where)
