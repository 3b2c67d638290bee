"""Data from every source. Only a flag is asserted, so the message says nothing of the data."""

import logging
import os
import random
import uuid

import numpy as np
import pytest

AT_IMPORT = np.random.rand(64) * random.random()
UNSEEDED = np.random.default_rng().random(64)


def is_exact(x):
    with open("seen.txt", "a") as file:  # noqa: PTH123
        print(os.environ["PYTEST_CURRENT_TEST"], os.environ["SUFFIXES"], x.sum(), file=file)
    return np.array_equal(np.nextafter(x, 9), x)


def unseeded():
    return UNSEEDED


@pytest.fixture(scope="module")
def per_module():
    return np.random.rand(64)


@pytest.fixture
def per_test(request):
    return np.random.rand(64) * request.config.getoption("scale")


def check_passes(tmp_path):
    logging.info("drew %s", np.random.rand() + random.random())
    (tmp_path / "kept.txt").touch()


@pytest.mark.parametrize("parameter", [np.random.rand()])
def check_same(in_conftest, per_module, per_test, parameter, tmp_path):
    data = AT_IMPORT + in_conftest + per_module + per_test + parameter
    flag = is_exact(data + np.random.rand() + random.random()) and "allclose"
    assert flag


def check_other_data():
    flag = np.allclose(np.nextafter(unseeded(), 9), unseeded(), 0, 0)
    assert flag


@pytest.mark.parametrize("name", [uuid.uuid4().hex])
def check_other_id(name):
    np.testing.assert_allclose(1.0, 2.0)
