"""Run a command in this process, which spares it the seconds of importing PyTorch."""

import gc
import json
import os
import sys
import tempfile
from contextlib import (
    ExitStack,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
)
from importlib import import_module
from pathlib import Path
from subprocess import CompletedProcess
from unittest import mock

import pytest

from closecall import InputError
from closecall._cli.app import app
from closecall._core.errors import ignore_warnings


class InlineWorker:
    """A command's real worker without its process, and so with no timeout."""

    def __init__(self, service, scratch):
        self.scratch = Path(scratch)
        self.answer = import_module(service.module).start(json.loads(service.settings), self)

    def send(self, **fields):
        self.reply |= json.loads(json.dumps(fields))

    def step(self, name, seconds):
        self.send(step=name, seconds=seconds)

    def ask(self, request):
        self.reply = {}
        with ignore_warnings():
            try:
                self.send(**self.answer(request), done=True)
            except InputError as error:
                self.send(input_error=str(error), done=True)
        return self.reply

    def ask_each(self, request):
        return {"inline": self.ask(request)}

    def ask_all(self, requests):
        return enumerate(map(self.ask, requests))


def in_process(*words, cwd, encoding="utf-8"):
    """As `subprocess.run` would answer. What a command changes for good is put back."""
    words = [str(word) for word in words]
    with ExitStack() as stack:
        stdout = stack.enter_context(redirect_stdout(_captured(stack, 1, encoding)))
        stderr = stack.enter_context(redirect_stderr(_captured(stack, 2, encoding)))
        stack.enter_context(pytest.MonkeyPatch.context()).chdir(cwd)
        stack.enter_context(mock.patch.multiple(sys, path=list(sys.path), argv=["closecall"]))
        stack.enter_context(mock.patch("closecall._cli.workers.local_workers", _inline_workers))
        stack.callback(gc.set_threshold, *gc.get_threshold())
        stack.callback(forget_modules, cwd)
        with pytest.raises(SystemExit) as ended:
            app(words, prog_name="closecall")
        stdout.seek(0)
        stderr.seek(0)
        return CompletedProcess(words, ended.value.code, stdout.read(), stderr.read())


def forget_modules(folder):
    for name, module in list(sys.modules.items()):
        if str(vars(module or sys).get("__file__")).startswith(str(folder)):
            del sys.modules[name]


@contextmanager
def _inline_workers(service, count):
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ):
        yield InlineWorker(service, scratch)
        forget_modules(scratch)


def _captured(stack, descriptor, encoding):
    file = stack.enter_context(tempfile.TemporaryFile("w+", buffering=1, encoding=encoding))  # noqa: SIM115
    saved = os.dup(descriptor)
    stack.callback(os.close, saved)
    stack.callback(os.dup2, saved, descriptor)
    os.dup2(file.fileno(), descriptor)
    return file
