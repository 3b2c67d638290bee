"""Triage in this process, and messages to give it."""

import os
import tempfile
from pathlib import Path

from closecall._output.results.outcome import Outcome
from closecall._triage.triage import triage

# pytest prints differently under CI, with other plugins, and in a terminal of another width.
PLAIN_ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("CI", "BUILD_NUMBER", "PYTEST_", "PYTORCH_", "FORCE_COLOR"))
} | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "80", "PYTHONUTF8": "1"}


def read(*paths):
    outcome = Outcome()
    triage([os.fspath(path) for path in paths], outcome)
    return outcome


def read_text(content):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path)


def only(content):
    (entry,) = read_text(content).entries
    return entry


def answers(outcome):
    """What must not depend on how a log was printed or saved."""
    assert outcome.problems == []
    return sorted(
        (
            entry.test,
            entry.verdict.kind,
            entry.verdict.cause or "",
            repr(sorted(entry.figures.items())),
        )
        for entry in outcome.entries
    )


def torch_message(count, total, largest, relative, atol=1e-05, rtol=1.3e-06, at=((3,), (5,))):
    return (
        "AssertionError: Tensor-likes are not close!\n\n"
        f"Mismatched elements: {count} / {total} ({count / total:.1%})\n"
        f"Greatest absolute difference: {largest} at index {at[0]} (up to {atol} allowed)\n"
        f"Greatest relative difference: {relative} at index {at[1]} (up to {rtol} allowed)\n"
    )


def failed(test, message):
    return f"FAILED {test} - {message}\n"
