from pathlib import Path

import pytest

from closecall._cli import compare
from closecall._output.results.outcome import Outcome


@pytest.fixture
def compared(tmp_path, monkeypatch):
    """The command's work in this process, in an empty folder. Returns its Outcome."""
    monkeypatch.chdir(tmp_path)

    def compared(actual, expected, html=None, **options):
        paths = Path(actual), Path(expected)
        options = compare.Options(html=html and Path(html), **options)
        compare.run(outcome := Outcome(), *paths, options)
        assert not outcome.crashed, outcome.problems
        return outcome

    return compared
