"""A child's side: answer one request a line, and send each fact at once, in case of a crash."""

import faulthandler
import json
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from ..._core.errors import InputError

# Budget: importing PyTorch, OpInfo and a compiler takes 10 s, and far longer from a network disk.
START_SECONDS = 600
# Budget: a child whose parent was killed must not hold a team's accelerator for good.
_IDLE_SECONDS = 600

Answer = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass
class Parent:
    channel: TextIO
    scratch: Path  # a folder that it removes once this process has ended

    def send(self, **fields: Any) -> None:
        print(json.dumps(fields), file=self.channel, flush=True)

    def step(self, name: str, seconds: float) -> None:
        """A crash or a timeout is put down to the last step that was announced."""
        self.send(step=name, seconds=seconds)
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)


def serve(scratch: str, module: str, settings: str) -> None:
    # Kernels and compilers print and may read, so the parent gets descriptors of its own.
    requests = os.fdopen(os.dup(0), encoding="utf-8")
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    warnings.simplefilter("ignore")  # nobody reads them, and they would bury a crash's last words
    del sys.argv[1:]
    parent = Parent(channel, Path(scratch))
    answer: Answer = import_module(module).start(json.loads(settings), parent)
    for line in requests:
        try:
            parent.send(**answer(json.loads(line)), done=True)
        except InputError as error:
            parent.send(input_error=str(error), done=True)
        faulthandler.dump_traceback_later(_IDLE_SECONDS, exit=True, file=2)
