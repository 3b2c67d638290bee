import ctypes
import itertools

from numpy.testing import assert_allclose

RUNS = itertools.count()


def test_judged_before_the_crash():
    assert_allclose([1.0, 2.0], [2.0, 4.0])


def test_reads_a_null_pointer():
    if next(RUNS):
        ctypes.string_at(0)
    assert_allclose(1.0, 2.0)
