"""Stop a second run, or its analysis, that takes too much time or memory."""

import ctypes
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import psutil

from .._core import budget
from .._core.budget import OverBudget

_POLL_SECONDS = 0.05  # at some GB/s, memory grows by about 0.1 GB between two looks
# Work that passes no checkpoint for this long after its budget is spent gets interrupted, and
# what is unwinding gets as long to clean up.
_GRACE_SECONDS = 2.0
# A kernel that is this far overdue, and answers to nothing, is not going to return.
_STUCK_SECONDS = 120.0
# The rest is left for other processes, and for what is taken between two looks.
_FREE_SHARE = 0.8
# Garbage of less than this share of the budget is not worth a collection of its own.
_NOTABLE_SHARE = 0.02


def default_memory(processes: int) -> float:
    free = budget.free_memory()
    return _FREE_SHARE * free / processes


class Watchdog:
    def __init__(self, memory: float, give_up: Callable[[str], None]) -> None:
        self.memory, self._give_up = memory, give_up
        self.exceeded: str | None = None  # "time" or "memory"
        self._process = psutil.Process()
        self._deadline = self._next_stop = 0.0
        self._base = self._used = self._depth = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        done, owner = threading.Event(), threading.get_ident()
        with ExitStack() as stack:
            # Only a signal wakes a sleep. Windows has none to send, and makes do without.
            wakes = hasattr(signal, "pthread_kill") and owner == threading.main_thread().ident
            if wakes:
                previous = signal.signal(signal.SIGUSR2, lambda *_: self._guard(0))
                stack.callback(signal.signal, signal.SIGUSR2, previous or signal.SIG_DFL)
            thread = threading.Thread(target=self._watch, args=(done, owner, wakes), daemon=True)
            budget.guards.append(self._guard)
            stack.callback(budget.guards.remove, self._guard)
            thread.start()
            stack.callback(thread.join)
            stack.callback(done.set)
            yield

    def start(self, seconds: float, from_here: bool = True) -> None:
        """A new budget. Memory is counted `from_here`, or from where it was before."""
        used = self._process.memory_info().rss
        self._base = used if from_here else self._base
        self._deadline, self._used = time.monotonic() + seconds, used - self._base
        self.exceeded, self._next_stop = None, 0.0

    @property
    def has_grown(self) -> bool:
        return self._process.memory_info().rss - self._base > _NOTABLE_SHARE * self.memory

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Work outside this, such as a fixture's teardown, is never stopped."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _look(self, nbytes: int) -> None:
        if self._used + nbytes > self.memory:
            self.exceeded = self.exceeded or "memory"
        elif time.monotonic() > self._deadline:
            self.exceeded = self.exceeded or "time"

    def _guard(self, nbytes: int) -> None:
        if self._depth:
            self._look(nbytes)
            if self.exceeded and time.monotonic() >= self._next_stop:
                self._next_stop = time.monotonic() + _GRACE_SECONDS
                raise OverBudget

    def _watch(self, done: threading.Event, owner: int, wakes: bool) -> None:
        since = time.monotonic()
        while not done.wait(_POLL_SECONDS):
            self._used = self._process.memory_info().rss - self._base
            if self._depth:
                self._look(0)
            now = time.monotonic()
            if self._depth and now > self._deadline + _STUCK_SECONDS:
                self._give_up("a second run could not be stopped")
            if not (self._depth and self.exceeded) or now < self._next_stop:
                since = now
            elif self.exceeded == "memory" or now - since > _GRACE_SECONDS:
                if wakes:
                    signal.pthread_kill(owner, signal.SIGUSR2)
                else:
                    self._next_stop = now + _GRACE_SECONDS
                    interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
                    interrupt(ctypes.c_ulong(owner), ctypes.py_object(OverBudget))
