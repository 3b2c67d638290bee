"""Start a child for the second runs, gather what it finds, and replace it if it dies or hangs."""

import gc
import math
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from .._core.budget import free_memory
from .._core.finding import Finding
from .._core.importing import accelerator_in_use
from .._messages import plugin as words
from .child import kill_descendants
from .protocol import (
    INVOCATION,
    JOB,
    OUTPUT,
    Channel,
    Invocation,
    RerunJob,
    RerunResults,
    RerunTest,
    Settings,
    Step,
    entry_for,
    over_budget,
    undecided,
)

_POLL_SECONDS = 0.05  # at some GB/s, memory grows by about 0.1 GB between two looks
# Budget: past its time, the child gets this long to stop by itself and tear its fixtures down.
_GRACE_SECONDS = 2.0
# Budget: the rest is left for other processes, and for what is taken between two looks.
_FREE_SHARE = 0.8
_LIBRARIES = ("numpy", "torch", "jax.numpy", "torch.onnx")
# Not `-m`, since closecall itself may be found only on this process's path.
_BOOTSTRAP = f"""
import pathlib, sys
sys.path[:] = sys.argv[2:]
from {__package__}.child import main
main(pathlib.Path(sys.argv[1]))
"""


class Supervisor:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        invocation: Invocation,
        results: RerunResults,
    ) -> None:
        self._settings, self._invocation, self._results = settings, invocation, results
        _release_memory()
        workers = (invocation.workerinput or {}).get("workercount", 1)
        self._memory = settings.memory or _FREE_SHARE * free_memory() / workers
        self._audit_began = math.inf
        self._status = _StatusLine(config)

    def run(self, tests: list[RerunTest]) -> None:
        """Failed tests come first, and then those to audit."""
        pending = []
        for test in tests:
            if test.failures and test.seconds >= self._settings.seconds:
                self._give_up(test, over_budget("time", self._settings.seconds, self._memory))
            else:
                pending.append(test)
        try:
            self._status.begin(pending)
            while pending and self._audit_seconds_left() > 0:
                with tempfile.TemporaryDirectory(
                    prefix="closecall-", ignore_cleanup_errors=True
                ) as folder:
                    pending = self._run_child(pending, Path(folder))
        finally:
            self._status.clear()

    def _audit_seconds_left(self) -> float:
        return self._settings.audit_seconds - max(0, time.monotonic() - self._audit_began)

    def _run_child(self, tests: list[RerunTest], folder: Path) -> list[RerunTest]:
        """The tests that it did not come to."""
        child = self._start(tests, folder)
        try:
            index, exceeded = self._watch(child, Channel(folder), tests)
        except KeyboardInterrupt:  # Ctrl-C reaches the child too
            with suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_SECONDS)
            raise
        finally:
            if child.poll() is None:
                kill_descendants(child.pid)
                child.kill()
                child.wait()
        ending = words.too_much(exceeded) if exceeded else _ending(child.returncode)
        if index is None:
            output = (folder / OUTPUT).read_text("utf-8", "replace").strip()
            last_line = output.rpartition("\n")[2] if child.returncode > 0 else ""
            self._results.stopped = words.could_not_start(ending, last_line)
            return []
        if index < len(tests):
            test = tests[index]
            if exceeded:
                self._give_up(test, over_budget(exceeded, self._settings.seconds, self._memory))
            elif test.failures:
                self._give_up(test, undecided("not_reached", reason=words.died(ending)))
            else:
                self._results.audit_notes.append(f"{test.nodeid}: {words.died(ending)}")
                self._results.finished += 1
        return tests[index + 1 :]

    def _start(self, tests: list[RerunTest], folder: Path) -> subprocess.Popen[bytes]:
        invocation, libraries = self._invocation, [n for n in _LIBRARIES if n in sys.modules]
        job = RerunJob(self._settings, tests, libraries, self._memory, self._audit_seconds_left())
        if "torch" in libraries:
            from .._program.settings import read_settings

            job = replace(job, torch_settings=read_settings())
        (folder / INVOCATION).write_bytes(pickle.dumps(invocation))
        (folder / JOB).write_bytes(pickle.dumps(job))
        flags = ["-O"] * sys.flags.optimize + ["-B"] * sys.dont_write_bytecode
        with (folder / OUTPUT).open("wb") as output:
            return subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOTSTRAP, folder, *invocation.path],
                cwd=invocation.folder,
                env=invocation.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def _watch(
        self, child: subprocess.Popen[bytes], channel: Channel, tests: list[RerunTest]
    ) -> tuple[int | None, str | None]:
        """Until it ends or passes a limit: the test that it was at, and "time" or "memory"."""
        step = Step(child.pid, None, self._invocation.start_seconds, math.inf)
        began = time.monotonic()
        while True:
            has_ended = child.poll() is not None  # asked first, so that no message is lost
            for message in channel.receive():
                if isinstance(message, RerunResults):
                    self._results.add(message)
                    continue
                step, began = message, time.monotonic()
                if step.test is not None and step.test < len(tests):
                    self._status.show(tests[step.test])
                    if not tests[step.test].failures:
                        self._audit_began = min(self._audit_began, began)
            if has_ended:
                return step.test, None
            if time.monotonic() > began + step.seconds + _GRACE_SECONDS:
                return step.test, "time"
            with suppress(psutil.Error):  # it has just ended
                if psutil.Process(step.pid).memory_info().rss > step.max_rss:
                    return step.test, "memory"
            time.sleep(_POLL_SECONDS)

    def _give_up(self, test: RerunTest, finding: Finding) -> None:
        """A verdict that arrived before the end stands."""
        for failure in test.failures:
            entry = entry_for(test.nodeid, failure.message, finding)
            self._results.verdicts.setdefault(failure.key, entry)


def _release_memory() -> None:
    """The child cannot use what this process's allocator keeps on the device."""
    torch = sys.modules.get("torch")
    device = torch and accelerator_in_use(torch)
    if hasattr(device, "empty_cache"):
        gc.collect()
        with suppress(RuntimeError):  # a failed kernel may have left the device unusable here
            device.empty_cache()  # type: ignore[union-attr]


def _ending(status: int) -> str:
    names = {-each.value: each.name for each in signal.Signals}
    return names.get(status, f"exit status {status}")


class _StatusLine:
    """One line on a terminal that says what the wait is for."""

    def __init__(self, config: pytest.Config) -> None:
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        is_terminal = reporter is not None and config.get_terminal_writer()._file.isatty()  # noqa: SLF001
        self._writer = config.get_terminal_writer() if is_terminal else None
        self._counts: dict[int, str] = {}

    def begin(self, tests: list[RerunTest]) -> None:
        for verb, has_failed in (("judging", True), ("auditing", False)):
            these = [test for test in tests if bool(test.failures) == has_failed]
            self._counts |= {id(t): f"{verb} {n}/{len(these)}" for n, t in enumerate(these, 1)}
        if self._writer:
            self._writer.line()
        self._write("closecall: collecting for the second runs (Ctrl-C skips them)")

    def show(self, test: RerunTest) -> None:
        self._write(f"closecall: {self._counts[id(test)]} (Ctrl-C skips the rest): {test.nodeid}")

    def clear(self) -> None:
        self._write("")

    def _write(self, text: str) -> None:
        if self._writer:
            width = self._writer.fullwidth - 1
            self._writer.write(f"\r{text[:width]:{width}}\r", flush=True)
