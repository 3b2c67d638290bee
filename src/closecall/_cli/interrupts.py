"""Ctrl-C that is not lost.

Parts of PyTorch swallow any exception while they are imported, and are then left half built. So
Ctrl-C waits for the end of an import. PyTorch's own comes before any work, and is not waited for.
"""

import _thread  # noqa: PLC2701 - the standard library's
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from .._core.progress import make_room

_INTERRUPTED = "interrupted"
_INTERRUPTED_STATUS = 130  # what a shell gives for a command that Ctrl-C ended
# The parts of PyTorch that are imported late take about two seconds.
_PATIENCE_SECONDS, _RETRY_SECONDS = 10.0, 0.05


@contextmanager
def deferred_during_imports() -> Iterator[None]:
    """Ends in KeyboardInterrupt after a Ctrl-C, unless the work inside was given that itself."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    handler = _InterruptHandler()
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        if handler.retry:
            handler.retry.cancel()
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if handler.retry:
        raise KeyboardInterrupt


class _InterruptHandler:
    def __init__(self) -> None:
        self.retry: threading.Timer | None = None  # while a Ctrl-C waits
        self._deadline = 0.0

    def __call__(self, _: int, frame: FrameType | None) -> None:
        if self.retry:
            self.retry.cancel()
        else:
            self._deadline = time.monotonic() + _PATIENCE_SECONDS
        self.retry = None
        modules = _being_imported(frame)
        if "torch" in modules:
            make_room()
            print(f"closecall: {_INTERRUPTED}", file=sys.stderr, flush=True)
            os._exit(_INTERRUPTED_STATUS)
        if not modules or time.monotonic() > self._deadline:
            raise KeyboardInterrupt
        self.retry = threading.Timer(_RETRY_SECONDS, _interrupt, [threading.get_ident()])
        self.retry.daemon = True
        self.retry.start()


def _being_imported(frame: FrameType | None) -> list[object]:
    frames = (each for each, _ in traceback.walk_stack(frame))
    return [f.f_locals.get("name") for f in frames if f.f_code.co_name == "_find_and_load"]


def _interrupt(thread: int) -> None:
    """Only a real signal wakes a sleep. Windows has none to send, and makes do without."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(thread, signal.SIGINT)
    else:
        _thread.interrupt_main()
