"""If a second run crashes the interpreter or never returns, still finish pytest's own report."""

import ctypes
import faulthandler
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import pytest

_FATAL = ("SIGABRT", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")
# A process that has crashed may deadlock while it reports. This is ample for any report.
_REPORT_SECONDS = 60
# Larger than `struct sigaction` on any system. Only the system reads it.
_ACTION_BYTES = 512


def finish_and_exit(session: pytest.Session) -> NoReturn:
    status = pytest.ExitCode.TESTS_FAILED if session.testsfailed else pytest.ExitCode.OK
    try:
        if capture := session.config.pluginmanager.get_plugin("capturemanager"):
            capture.suspend_global_capture()
        faulthandler.dump_traceback_later(_REPORT_SECONDS, exit=True, file=2)
        session.exitstatus = status
        session.config.hook.pytest_sessionfinish(session=session, exitstatus=status)
        sys.stdout.flush()
    finally:
        os._exit(session.exitstatus)


@contextmanager
def on_crash(give_up: Callable[[str], None]) -> Iterator[None]:
    """Python's own handlers run too late for a crash, so this one is set in C. POSIX only."""
    if os.name != "posix":
        yield
        return
    libc = ctypes.CDLL(None)

    @ctypes.CFUNCTYPE(None, ctypes.c_int)  # type: ignore[untyped-decorator]
    def handler(number: int) -> None:
        libc.signal(number, None)
        give_up(f"a second run crashed the process ({signal.Signals(number).name})")

    with ExitStack() as stack:
        for number in (int(getattr(signal, name)) for name in _FATAL):
            before = ctypes.create_string_buffer(_ACTION_BYTES)
            libc.sigaction(number, None, before)
            stack.callback(libc.sigaction, number, before, None)
            libc.signal(number, handler)
        yield
