"""`triage` and `sweep`: the table, and the files that were asked for."""

from pathlib import Path

from .._messages.registry import count
from .._output.results.exports import case_list, deselect_list, override_list
from .._output.results.outcome import Outcome
from .._output.results.overview import as_markdown, as_table, overview
from .._output.results.writing import STDOUT, write_whole

# Each list's writer, and what it needs to know of a test.
_LISTS = {"cases": (case_list, "class"), "deselect": (deselect_list, "file")}


def write_files(command: str, files: dict[str, str], outcome: Outcome, warnings: list[str]) -> str:
    """Write the files, and return the text for standard output."""
    texts = {}
    for option, (lister, lacking) in _LISTS.items():
        if option in files:
            texts[option], left_out = lister(outcome.entries)
            if left_out:
                tests = f"{count(len(left_out), 'test')} whose {lacking} is not in the logs"
                warnings.append(f"--{option} leaves out {tests}, such as {left_out[0]}")
    if "overrides" in files:
        texts["overrides"] = override_list(outcome.entries)
    told = overview(outcome)
    if "markdown" in files:
        remarks = [*(problem.message for problem in outcome.problems), *warnings]
        texts["markdown"] = as_markdown(told, remarks, command)
    table = as_table(told)
    for option, file in files.items():
        if file == STDOUT:
            table = texts[option]
        else:
            with outcome.using(file):
                write_whole(Path(file), texts[option])
    return table
