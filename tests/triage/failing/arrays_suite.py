"""NumPy and plain checks that fail on purpose."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_max_ulp

X = np.random.default_rng(0).standard_normal((6, 40))


@pytest.fixture
def device():
    raise OSError("no such device")


def test_other_order():
    x = np.abs(X).astype("f4")
    assert_allclose(np.cumsum(x[:, ::-1], 1)[:, -1], x.sum(1), rtol=1e-8)


def test_biased_deviation():
    assert_allclose(X.std(1, ddof=1), X.std(1))


def test_root_through_float32():
    x = np.abs(X[0, :6])
    assert_allclose(np.sqrt(x.astype("f4")).astype("f8"), np.sqrt(x), rtol=1e-12)


def test_stray_nan():
    assert_allclose(np.array([np.nan, 1.5]), np.array([0.0, 1.5]))


def test_one_ulp():
    assert_array_max_ulp(np.nextafter(X, 9), X, maxulp=0)


def test_bare_bound():
    error = float(np.abs(X).max())
    assert error < 1e-3


def test_in_setup(device):
    """Never runs."""


def test_bad_reshape():
    X.reshape(7, 7)


def test_passes():
    assert_allclose(X, X)
