"""On a Dask worker: kernels run in a child process, so that their crashes never reach Dask.

A task that killed its worker would be tried on three more, take other tasks with it, and need a
nanny. A child needs no setting of the team's cluster.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import psutil

from .plan import Target

Reply = dict[str, Any]

_MODULE = f"{__package__}.worker.serve"
# The child stops itself on time. This is for one that is too far gone for that.
_GRACE_SECONDS = 10
_LOG_TAIL_BYTES = 20_000  # bytes of the child's output; a traceback of 100 frames fits


@dataclass(frozen=True)
class Job:
    sweep: str  # tells one sweep's children from another's on a shared cluster
    target: Target
    folder: str  # the user's, from which a back end is imported if the worker has it too


class Child:
    def __init__(self, job: Job) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed in stop()
        # One thread, so that a result does not depend on the machine or the number of workers.
        environment = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONHASHSEED": "0"}
        # Apart from the terminal, so that Ctrl-C is not taken for a crash of the kernel.
        own_group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", _MODULE, json.dumps(asdict(job.target))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=job.folder if Path(job.folder).is_dir() else None,
            env=environment,
            encoding="utf-8",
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

    def ask(self, request: Reply) -> Reply:
        """All that the child said, later words over earlier ones; under "death", how it died."""
        start, reply, is_overdue = os.fstat(self._log.fileno()).st_size, Reply(), False
        with suppress(OSError):  # it is dead already, which the reading below finds
            print(json.dumps(request), file=self._process.stdin, flush=True)
        try:
            limit = None
            while (line := self._lines.get(timeout=limit)).endswith("\n"):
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

    def kill(self) -> None:
        """With the compilers that it started. Once it is dead, only its group finds those."""
        if hasattr(os, "killpg"):
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(psutil.Error):
            for each in psutil.Process(self._process.pid).children(recursive=True):
                each.kill()
        self._process.kill()


_lock = threading.Lock()
_idle: dict[str, list[Child]] = {}
_busy: dict[Child, str] = {}
_ended: set[str] = set()


def ask(request: Reply, job: Job) -> Reply:
    """A Dask task. Each of a worker's threads gets a child to itself."""
    with _lock:
        if job.sweep in _ended:
            return {}
        idle = _idle.setdefault(job.sweep, [])
        while idle and not idle[-1].is_alive:
            idle.pop().stop()
        child = idle.pop() if idle else Child(job)
        _busy[child] = job.sweep
    is_fit = False
    try:
        reply = child.ask(request)
        is_fit = "death" not in reply and not reply.get("device_lost")
        return reply
    finally:
        with _lock:
            del _busy[child]
            if is_fit and job.sweep not in _ended:
                _idle[job.sweep].append(child)
            else:
                child.stop()


def end(sweep: str) -> None:
    with _lock:
        _ended.add(sweep)
        for child in _idle.pop(sweep, []):
            child.stop()
        for child in (each for each, owner in _busy.items() if owner == sweep):
            child.kill()
