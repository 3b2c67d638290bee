"""Kernels run in child processes, so that a crash or a hang costs one request.

A `ProcessPoolExecutor` would not do: one crash breaks the whole pool, a hung task cannot be
stopped, and what a task had found before it died is lost.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import psutil

from ..._core.budget import free_memory
from ..._core.errors import InputError, describe

Request = dict[str, Any]
Reply = dict[str, Any]

# Not `-m`, with which a file of the user's in the working folder could stand in for any module.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path);"
    f" from {__package__}.serving import serve; serve(*sys.argv[1:])"
)
# The child stops itself on time. This is for one that is too far gone for that.
_GRACE_SECONDS = 10
_LOG_TAIL_BYTES = 20_000  # bytes of the child's output; a traceback of 100 frames fits
# Measured: 0.45 GB for PyTorch and OpInfo, and up to 3 GB at the largest 16-bit samples.
_CHILD_BYTES = 3 * 10**9
_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not end a wait


@dataclass(frozen=True)
class Service:
    """What a child runs: a module whose `start(settings, parent)` gives a `serving.Answer`."""

    module: str
    settings: str  # as JSON
    device: str

    @property
    def is_on_accelerator(self) -> bool:
        """Each child takes half a gigabyte of a GPU, and some GPUs admit only one."""
        return self.device.partition(":")[0] != "cpu"


class Workers(Protocol):
    """Where the work runs: on this machine, or on a cluster."""

    def ask_each(self, request: Request) -> dict[str, Reply]:
        """Each worker's reply, by its name."""

    def ask_all(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        """Each request's position and its reply, as they come."""


class Child:
    """It runs in `folder`, if this machine has that."""

    def __init__(self, service: Service, folder: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed in stop()
        # Ours to remove, since a child that crashes cannot.
        self._scratch = tempfile.TemporaryDirectory(prefix="closecall-", ignore_cleanup_errors=True)
        # One thread, so that a result does not depend on the machine or the number of workers.
        environment = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONHASHSEED": "0"}
        # Apart from the terminal, so that Ctrl-C is not taken for a crash of the kernel.
        own_group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, self._scratch.name, service.module, service.settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=folder if Path(folder).is_dir() else None,
            env=environment,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            creationflags=own_group,
        )
        # One thread for its whole life: in Python 3.11, starting one while Dask's profiler reads
        # the frames can deadlock, and a timer for each step did so within minutes.
        self._lines: SimpleQueue[str] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put("")

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Request) -> Reply:
        """All that the child sent, later fields over earlier ones; under "death", how it died."""
        start, reply, is_overdue = os.fstat(self._log.fileno()).st_size, Reply(), False
        with suppress(OSError):  # it is dead already, which the reading below finds
            print(json.dumps(request), file=self._process.stdin, flush=True)
        try:
            limit = None
            while (line := self._lines.get(timeout=limit)).endswith("\n"):
                with suppress(ValueError, TypeError):  # a kernel may write to any descriptor
                    reply |= json.loads(line)
                if reply.get("done"):
                    return reply
                limit = reply["seconds"] + _GRACE_SECONDS
        except Empty:
            is_overdue = self.is_alive  # else it died, and a process of its own holds the pipe
            self.kill()
        status = self._process.wait()
        self._log.seek(max(start, os.fstat(self._log.fileno()).st_size - _LOG_TAIL_BYTES))
        log = self._log.read().decode("utf-8", "replace")
        hung = is_overdue or (status == 1 and "Timeout (" in log)
        return reply | {"death": {"status": status, "hung": hung, "log": log}}

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        for file in (self._process.stdin, self._log):
            with suppress(OSError):
                assert file
                file.close()
        self._scratch.cleanup()

    def kill(self) -> None:
        """With the compilers that it started. Once it is dead, only its group finds those."""
        if hasattr(os, "killpg"):
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(psutil.Error):
            for each in psutil.Process(self._process.pid).children(recursive=True):
                each.kill()
        self._process.kill()
        self._lines.put("")  # ends `ask`, even if a process that escaped still holds the pipe


class ChildPool:
    """Each thread that asks gets a child to itself. One that dies or is spent is replaced."""

    def __init__(self, service: Service, folder: str) -> None:
        self._service, self._folder = service, folder
        self._lock = threading.Lock()
        self._idle: list[Child] = []
        self._busy: set[Child] = set()
        self._is_closed = False

    def ask(self, request: Request) -> Reply:
        """Empty once the pool is closed."""
        with self._lock:
            if self._is_closed:
                return {}
            while self._idle and not self._idle[-1].is_alive:
                self._idle.pop().stop()
            child = self._idle.pop() if self._idle else Child(self._service, self._folder)
            self._busy.add(child)
        is_reusable = False
        try:
            reply = child.ask(request)
            is_reusable = "death" not in reply and not reply.get("is_spent")
            return reply
        finally:
            with self._lock:
                self._busy.remove(child)
                if is_reusable and not self._is_closed:
                    self._idle.append(child)
                else:
                    child.stop()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().stop()
            for child in self._busy:
                child.kill()


@dataclass(frozen=True)
class LocalWorkers:
    count: int
    threads: ThreadPoolExecutor  # they only watch the children
    children: ChildPool

    def ask_each(self, request: Request) -> dict[str, Reply]:
        """All at once, so that the children import PyTorch side by side."""
        return {f"worker {at + 1}": reply for at, reply in self.ask_all([request] * self.count)}

    def ask_all(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        waiting = enumerate(requests)
        running: dict[Future[Reply], int] = {}
        while True:
            # One more for each thread, so that none waits while a reply is written down.
            for position, request in islice(waiting, 2 * self.count - len(running)):
                running[self.threads.submit(self.children.ask, request)] = position
            if not running:
                return
            for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                yield running.pop(future), future.result()


@contextmanager
def local_workers(service: Service, count: int | None) -> Iterator[Workers]:
    """If no count is given, one for each core, as memory allows; or one for an accelerator."""
    count = count or int(service.is_on_accelerator)
    count = count or max(min(_usable_cores(), free_memory() // _CHILD_BYTES), 1)
    children = ChildPool(service, str(Path.cwd()))
    # The children are killed first, since the executor waits for its threads.
    with ThreadPoolExecutor(count) as threads, closing(children):
        try:
            yield LocalWorkers(count, threads, children)
        except OSError as error:
            raise InputError(
                f"a worker's process failed ({describe(error)}); run the same command again to"
                " resume, perhaps with fewer --workers"
            ) from error


def _usable_cores() -> int:
    """A batch job may be confined to a few of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
