"""`closecall triage`: read the logs, and report on them."""

import gc
import sys

from .._core.errors import InputError
from .._output.results.outcome import Outcome
from .._triage.sources import STDIN
from .._triage.triage import triage
from .reports import Reports


def run(logs: list[str], reports: Reports) -> int:
    def work(outcome: Outcome) -> list[str]:
        if not logs and (sys.stdin is None or sys.stdin.isatty()):
            raise InputError("name a log, or pipe one in; to paste one, give - as its name")
        return triage(logs or [STDIN], outcome, reports.paths)

    gc.freeze()  # collecting among the imports, now and at exit, is a tenth of a short run
    return reports.run(work, logs)
