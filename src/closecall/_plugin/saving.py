"""--closecall-save: a case for each failure. Whatever goes wrong here, the verdict stands."""

from functools import partial
from pathlib import Path

from .._core.budget import OverBudget
from .._core.errors import InputError
from .._core.finding import Finding
from .._messages import cases as words
from .._output.cases.folders import name_for
from .rerun.listener import Check
from .settings import Settings
from .watchdog import Watchdog


def saved(
    finding: Finding, check: Check, test: str, settings: Settings, watchdog: Watchdog
) -> Finding:
    """A verdict with no contract is about the second run itself, and not about its numbers."""
    if settings.save is None or finding.contract is None:
        return finding
    from .._output.cases.storage import try_saving

    folder = settings.save / name_for(test)
    return try_saving(finding, partial(_save, folder, finding, check, test, settings, watchdog))


def _save(
    folder: Path, finding: Finding, check: Check, test: str, settings: Settings, watchdog: Watchdog
) -> Path:
    from .._workflows.pair.cases import save_comparison

    if check.comparison is None:
        raise InputError(words.NOT_TWO_ARRAYS)
    watchdog.start(settings.seconds, from_here=False)
    try:
        with watchdog.guarding():
            return save_comparison(folder, finding, check.comparison, settings.precision, test)
    except OverBudget:
        raise InputError(words.over_budget(watchdog.exceeded)) from None
