"""Run a command in this process, which spares it the seconds of importing PyTorch."""

import gc
import os
import sys
import tempfile
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest import mock

import pytest

from closecall._cli.app import app


def in_process(*words, cwd, encoding="utf-8"):
    """As `subprocess.run` would answer. What a command changes for good is put back."""
    words = [str(word) for word in words]
    with ExitStack() as stack:
        stdout = stack.enter_context(redirect_stdout(_captured(stack, 1, encoding)))
        stderr = stack.enter_context(redirect_stderr(_captured(stack, 2, encoding)))
        stack.enter_context(chdir(cwd))
        stack.enter_context(mock.patch.multiple(sys, path=list(sys.path), argv=["closecall"]))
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


def _captured(stack, descriptor, encoding):
    file = stack.enter_context(tempfile.TemporaryFile("w+", buffering=1, encoding=encoding))  # noqa: SIM115
    saved = os.dup(descriptor)
    stack.callback(os.close, saved)
    stack.callback(os.dup2, saved, descriptor)
    os.dup2(file.fileno(), descriptor)
    return file
