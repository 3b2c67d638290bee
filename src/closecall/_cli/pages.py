"""--html: check where a page is to go before the work, and write it whole or not at all."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from .._core.errors import InputError
from .._core.progress import Progress
from .._output.results.outcome import Outcome
from .._output.results.writing import write_whole

if TYPE_CHECKING:
    from .._output.html.page import Page

_HTML = (b"<!doctype html", b"<html")


def open_page(
    outcome: Outcome, path: Path | None, inputs: Iterable[Path], title: str, has_program: bool
) -> "Page | None":
    """None if no page is wanted, or if it cannot be written; the verdicts are still printed."""
    if path is None:
        return None
    with outcome.using(path):
        try:
            _check(path, inputs)
        except OSError as error:
            raise InputError(f"{path} cannot be written ({error.strerror})") from error
        from .._output.html.page import Page  # Jinja2 and Pillow take a tenth of a second to import

        return Page(title, has_program)
    return None


def _check(path: Path, inputs: Iterable[Path]) -> None:
    if str(path) == "-":
        raise InputError("a page cannot go to standard output; give --html the name of a file")
    if not path.exists():
        if not path.resolve().parent.is_dir():
            raise InputError(f"{path} cannot be written: the folder {path.parent} does not exist")
        return
    if any(each.exists() and path.samefile(each) for each in inputs):
        raise InputError(f"{path} is an input, and was left as it is; give --html another name")
    if not path.is_file():
        raise InputError(f"{path} is a folder or a device; give --html the name of a file")
    with path.open("rb") as file:
        start = file.read(256).strip().lower()  # room for blank lines before a tag
    if start and not start.startswith(_HTML):
        raise InputError(f"{path} is not a page, and was left as it is; give --html another name")


def save_page(outcome: Outcome, path: Path | None, page: "Page | None") -> None:
    if path and page:
        with outcome.using(path), Progress("drawing the page"):
            write_whole(path, page.render(outcome))
