"""The options that `judge` and `locate` share."""

from pathlib import Path

from .._output.cases.folders import check_free
from .._output.results.outcome import Outcome
from .._precision import parse_precision
from . import references


def check_options(
    outcome: Outcome, reference: str, precision: str | None, save: str | None
) -> Path | None:
    """These checks are quick, so they come before torch's import. Gives the folder to save in."""
    with outcome.using(precision):
        parse_precision(precision)
    with outcome.using(reference):
        references.split(reference)
    with outcome.using(save):
        return None if save is None else check_free(save)
    return None
