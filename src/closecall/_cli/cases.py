"""`closecall compare FOLDER`: a saved case, or a folder of them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .._arrays.compare.agreement import agreement
from .._arrays.compare.difference import Difference
from .._arrays.convert import Array
from .._arrays.io.pairing import natural
from .._arrays.numerics import widen
from .._arrays.windows import Sides
from .._core.errors import InputError
from .._core.formats import format_of
from .._core.progress import counted
from .._core.tree import label
from .._output.cases.case import MANIFEST, Case
from .._output.cases.storage import is_case, read_case
from .._output.results.entry import Entry
from .._output.results.outcome import Outcome
from .._precision import Precision
from .compare import Options
from .pages import open_page, save_page

if TYPE_CHECKING:
    from .._output.html.errors import ErrorField
    from .._output.html.page import Page


def run_on_cases(outcome: Outcome, given: Path, options: Options) -> None:
    folders: list[Path] = []
    with outcome.using(given):
        folders = _case_folders(given)
    for name in ("dtype", "shape", "precision"):
        if folders and (value := getattr(options, name)) is not None:
            outcome.add_problem(value, f"--{name} is for two files or folders; a case has its own")
    if outcome.problems:
        return
    has_program = any((folder / "exact.safetensors").exists() for folder in folders)
    page = open_page(outcome, options.html, [given], str(given), has_program)
    for folder in counted(folders, len(folders), "case"):
        with outcome.using(folder):
            _add_case(outcome, folder, read_case(folder), page)
    save_page(outcome, options.html, page)


def _case_folders(given: Path) -> list[Path]:
    try:
        if given.name == MANIFEST and given.is_file():
            return [given.parent]
        if not given.exists():
            raise InputError(f"{given} does not exist")
        if is_case(given):
            return [given]
        inner = given.iterdir() if given.is_dir() else ()
        folders = [each for each in inner if not each.name.startswith(".") and is_case(each)]
    except OSError as error:
        raise InputError(f"{given} cannot be read ({error.strerror})") from error
    if not folders:
        raise InputError(
            f"{given} is not a saved case or a folder of them; to compare arrays, give EXPECTED"
        )
    return sorted(folders, key=natural)


def _add_case(outcome: Outcome, folder: Path, case: Case, page: "Page | None") -> None:
    """The verdict is the stored one, which had the program to go by."""
    observed, due = case.part("observed"), case.part("exact") or case.part("expected")
    key = _named_output(case, observed, due)
    sides = None if key is None else Sides(observed[key], due[key])
    entry = Entry(
        str(folder),
        case.verdict,
        dtype=None if key is None else observed[key].dtype.name,
        device=case.device,
        extras={"agreement": sides and agreement(sides)},
    )
    outcome.entries.append(entry)
    if page:
        field: Callable[[], ErrorField] | None = None
        if key and sides and sides.size:
            field = partial(_case_field, case, key, sides)
        page.offer(len(outcome.entries) - 1, entry, field)


def _named_output(case: Case, observed: dict[str, Array], due: dict[str, Array]) -> str | None:
    """The one that the verdict names, or else the first. None if its shapes differ."""
    named = case.verdict.where.output if case.verdict.where else None
    key = next((each for each in case.outputs if label(each.path) == named), case.outputs[0]).key
    return key if key in observed and key in due and observed[key].shape == due[key].shape else None


def _case_field(case: Case, key: str, sides: Sides) -> "ErrorField":
    from .._output.html.errors import of_arrays, of_difference

    observed: Array = case.part("observed")[key]
    format = format_of(observed.dtype)
    if case.limit is None or format is None:
        return of_arrays(sides, Precision())
    exact, sigma = case.part("exact")[key], case.part("sigma")[key]
    return of_difference(Difference(widen(observed), widen(exact), sigma, case.limit, format))
