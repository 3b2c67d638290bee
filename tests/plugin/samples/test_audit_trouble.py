import os

import numpy as np
from numpy.testing import assert_allclose
from runs import is_second_run

DATA = np.random.default_rng().random(64)


def test_aborts():
    if is_second_run("abort"):
        os.abort()


def test_unseeded():
    assert_allclose(DATA / 3, DATA * (1 / 3), atol=10)
