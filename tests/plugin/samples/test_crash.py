import ctypes
import os
from contextlib import suppress

from numpy.testing import assert_allclose
from runs import is_second_run


def test_before():
    assert_allclose([1.0, 2.0], [2.0, 4.0])


def test_library_calls_exit():
    if is_second_run("exit"):
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).exit(0)
    assert_allclose(1.0, 2.0)


def test_reads_a_null_pointer():
    if is_second_run("null"):
        with suppress(OSError):
            ctypes.string_at(0)
        os.abort()  # on Windows, ctypes catches the fault
    assert_allclose(1.0, 2.0)


def test_after():
    assert_allclose([1.0, 2.0], [2.0, 4.0])
