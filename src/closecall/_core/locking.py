"""One call at a time: PyTorch's settings and the global generators belong to the whole process."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType

from .errors import InputError

# Budget: how long other code may stand still before it is taken to be waiting for this thread.
_STALL_SECONDS, _POLL_SECONDS = 10.0, 0.1
_PACKAGE = str(Path(__file__).parents[1])

_lock = threading.RLock()
_holder = 0  # the thread that took it last


@contextmanager
def exclusive() -> Iterator[None]:
    """Wait for other threads' calls, for as long as they make progress.

    A reference may itself wait for this thread, as for a pool's worker or one of autograd's.
    No lock can see that, so a holder that has stalled is taken for a deadlock.
    """
    global _holder
    watchdog = _Watchdog()
    while not _lock.acquire(timeout=_POLL_SECONDS):
        if watchdog.seconds_stalled(sys._current_frames().get(_holder)) > _STALL_SECONDS:  # noqa: SLF001
            raise InputError(
                "closecall runs one call at a time, and the function that it is judging in another"
                f" thread has stood still for {_STALL_SECONDS:g} s, perhaps waiting for this one;"
                " make this call from that thread, or after that call has returned"
            )
    try:
        _holder = threading.get_ident()
        yield
    finally:
        _lock.release()


class _Watchdog:
    """Our own code is progress, and so is any instruction that this call out of it has not been
    seen at before. So a compiler makes progress, and a loop that polls does not.
    """

    def __init__(self) -> None:
        self._caller: FrameType | None = None
        self._seen: set[tuple[CodeType, int]] = set()
        self._since = time.monotonic()

    def seconds_stalled(self, innermost: FrameType | None) -> float:
        caller = innermost
        while caller is not None and not caller.f_code.co_filename.startswith(_PACKAGE):
            caller = caller.f_back
        if caller is not self._caller:
            self._caller, self._seen = caller, set()
        place = innermost and (innermost.f_code, innermost.f_lasti)
        if place and (innermost is caller or place not in self._seen):
            self._seen.add(place)
            self._since = time.monotonic()
        return time.monotonic() - self._since
