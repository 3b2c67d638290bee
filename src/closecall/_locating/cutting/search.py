"""Judge a model through a back end."""

from dataclasses import replace
from pathlib import Path

from ..._backends import Backend
from ..._judging.judge import judge
from ..._precision import Request
from ..._tape.isolation import Call
from ..._verdict import Verdict


def locate_in_graph(
    backend: Backend, reference: Call, request: Request, save: Path | None
) -> Verdict:
    with backend.running():
        result, _ = replace(reference, function=backend.compile(reference.function)).run("it")
    return judge(list(result.values()), reference, request)
