"""The process for second runs: it starts pytest as the user did, and stops before any report."""

import os
import pickle
import shutil
import sys
import threading
from collections.abc import Generator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import psutil
import pytest

from .._core.budget import free_memory
from . import CHILD
from .protocol import INVOCATION, JOB, Channel, Invocation, RerunJob, Step
from .random_state import StartStates, restore_at_import

# Options that would start workers, wait for a person, end the run early, or touch a file of the
# user's before the session finishes. Some are those of xdist, pytest-reportlog, -html and Allure.
_OVERRIDES = {
    **dict.fromkeys(("numprocesses", "maxfail"), 0),
    **dict.fromkeys(("distload", "looponfail", "usepdb", "trace"), False),
    **dict.fromkeys(("cacheclear", "clean_alluredir"), False),
    **dict.fromkeys(("debug", "pastebin", "report_log", "htmlpath", "allure_report_dir")),
    "log_file": os.devnull,
}


def main(folder: Path) -> None:
    invocation: Invocation = pickle.loads((folder / INVOCATION).read_bytes())
    threading.Thread(target=_end_with, args=(invocation.pid, folder), daemon=True).start()
    child = _ChildPlugin(folder, invocation)
    # pytest-cov erases its data files before options can be overridden.
    args = ["--no-cov"] * ("no_cov" in invocation.options) + invocation.args
    sys.argv = invocation.argv
    restore_at_import(invocation.at_import)
    _exit(pytest.main(args, [*child.users_plugins(), child]))


class _ChildPlugin:
    def __init__(self, folder: Path, invocation: Invocation) -> None:
        self.__name__ = CHILD
        self._folder, self._invocation, self._channel = folder, invocation, Channel(folder)
        self._lacks: list[str] = []  # what this process could not load
        self._channel.send(Step(os.getpid(), None, invocation.start_seconds, free_memory()))

    def users_plugins(self) -> list[Any]:
        plugins = []
        for name, pickled in self._invocation.plugins.items():
            try:
                plugins.append(pickle.loads(pickled))
            except Exception:  # noqa: BLE001 - as for a class in a function, or in `__main__`
                self._lacks.append(f"the plugin {name}")
        return plugins

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
        config = yield
        options = vars(config.option)
        wanted = self._invocation.options | _OVERRIDES | {"basetemp": self._folder / "tmp"}
        options.update({name: value for name, value in wanted.items() if name in options})
        if self._invocation.workerinput is not None:
            vars(config).update(workerinput=self._invocation.workerinput, workeroutput={})
        return config

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            reason = report.longreprtext.strip().rpartition("\n")[2].removeprefix("E").strip()
            self._lacks.append(f"{report.nodeid} ({reason})")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        # Only now, since a test's module may set the environment before it imports a library.
        from .second_run import SecondRun

        job: RerunJob = pickle.loads((self._folder / JOB).read_bytes())
        for name in job.libraries:
            import_module(name)
        if job.torch_settings:
            from .._program.settings import apply_settings

            apply_settings(job.torch_settings)
        states = StartStates(self._invocation.at_import)
        session.config.pluginmanager.register(states)
        SecondRun(session, job, states, self._channel, self._lacks).run()
        _exit(0)
        yield  # as a wrapper, it comes before any other plugin's loop

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Generator[None, Any, Any]:
        _exit(exitstatus)
        yield


def _end_with(parent: int, folder: Path) -> NoReturn:
    with suppress(psutil.Error):
        psutil.Process(parent).wait()
    shutil.rmtree(folder, ignore_errors=True)
    _exit(1)


def _exit(status: int) -> NoReturn:
    """At once. Closing hooks write reports, and remove what the first process has yet to."""
    try:
        kill_descendants(os.getpid())
        sys.stdout.flush()
    finally:
        os._exit(status)


def kill_descendants(pid: int) -> None:
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
