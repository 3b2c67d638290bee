"""How a child died, from its exit status and what it printed last."""

import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .processes import Reply

_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')
_STANDARD = re.compile(r"(/lib/python3|\\Lib\\)(?!.*-packages)")  # Python's own library


def facts_of_death(reply: Reply, is_wanted: Callable[[str], bool] = bool) -> dict[str, Any]:
    """With the innermost frame in a file that is wanted."""
    death = reply["death"]
    facts = {"seconds": reply["seconds"]} if death["hung"] else {"how": _how(death["status"])}
    # faulthandler lists the main thread last.
    frames = _FRAME.findall(death["log"].rpartition("(most recent call first)")[2])
    frames = [each for each in frames if not _STANDARD.search(each[0])]
    if frame := next((each for each in frames if is_wanted(each[0])), None):
        facts["frame"] = f"{frame[2]}, at {frame[0]}:{frame[1]}"
    return facts


def _how(status: int) -> str:
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"exit status {status}"


def describe_death(reply: Reply) -> str:
    if "death" not in reply:
        return "it was stopped"
    death = reply["death"]
    if death["hung"]:
        return f"it took over {reply['seconds']:g} s"
    lines = [line for line in death["log"].splitlines() if line.strip()]
    fatal = [line for line in lines if line.startswith("Fatal Python error")]
    return ": ".join([_how(death["status"]), *(fatal or lines)[-1:]])


def is_users(file: str) -> bool:
    """Neither Python's own code, nor an installed package's, nor ours."""
    is_ours = Path(file).is_relative_to(Path(__file__).parents[2])
    return not (is_ours or file.startswith("<") or "-packages" in file or _STANDARD.search(file))
