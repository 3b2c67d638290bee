"""`closecall locate`: two models in files, or one and a device or a back end."""

from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .._core.errors import InputError
from .._core.importing import require_torch
from .._output.results.entry import Entry
from .._output.results.outcome import Outcome
from .._precision import parse_precision
from .._verdict import render
from . import references
from .checks import check_options


class UnderTest(NamedTuple):
    actual: str | None
    backend: str | None
    device: str | None

    @property
    def name(self) -> str:
        given = [each for each in self if each is not None]
        if len(given) != 1:
            raise InputError(
                "say what is under test with just one of ACTUAL (file.py:name), --backend and"
                " --device"
            )
        return given[0]

    def load(self, imported: dict[Path, ModuleType]) -> Any:
        from .._workflows.backends import backend_named

        if self.actual is not None:
            return references.load(self.actual, "ACTUAL", imported)
        return self.device if self.backend is None else backend_named(self.backend)


def run(
    outcome: Outcome,
    under_test: UnderTest,
    reference: str,
    inputs: Path | None,
    precision: str | None,
    save: str | None,
) -> None:
    with outcome.using(under_test.actual):
        if under_test.name == under_test.actual:
            references.split(under_test.name, "ACTUAL")
    folder = check_options(outcome, reference, precision, save)
    if outcome.problems:
        return
    with outcome.using(None):
        require_torch("locating")
        _locate(outcome, under_test, reference, inputs, precision, folder)


def _locate(
    outcome: Outcome,
    under_test: UnderTest,
    reference: str,
    inputs: Path | None,
    precision: str | None,
    folder: Path | None,
) -> None:
    from .._program.capture.isolation import Call
    from .._workflows.locate.locate import locate
    from . import arguments, tensors

    given = arguments.Arguments()
    imported: dict[Path, ModuleType] = {}
    if inputs is not None:
        with outcome.using(inputs):
            given = arguments.unpack_arguments(tensors.load(inputs), inputs)
    with outcome.using(reference):
        function = references.load(reference, imported=imported)
    with outcome.using(under_test.name):
        actual = under_test.load(imported)
    if outcome.problems:
        return
    with outcome.using(inputs):
        args, kwargs = arguments.match(given, function, inputs)
    if outcome.problems:
        return
    with outcome.using(under_test.name):
        try:
            finding = locate(
                actual, Call(function, args, dict(kwargs), 0), parse_precision(precision), folder
            )
        except SystemExit as error:  # its status would pass for a verdict
            raise InputError(f"a model called sys.exit({error.code!r})") from error
        outcome.entries.append(Entry(under_test.name, verdict := render(finding)))
        if "save_error" in verdict.evidence:
            outcome.add_problem(folder, verdict.evidence["save_error"])
