"""Tests that behave differently the second time, in a file that has no use for torch."""

import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

RUNS = Counter()
ONES = np.ones(64, np.float32)
NEXT = np.nextafter(ONES, 2)


def is_second_run(name):
    RUNS[name] += 1
    return RUNS[name] > 1


@pytest.fixture
def logged(request):
    yield
    time.sleep(0.1)
    with Path("teardowns.txt").open("a") as log:
        print(request.node.name, file=log)


def test_fails_once():
    assert_allclose(ONES, ONES if is_second_run("once") else 2 * ONES)


def test_sees_one_run_of_the_other():
    assert RUNS["once"] == 1


def test_race_in_the_first_run():
    assert_allclose(ONES, NEXT if is_second_run("race") else 2 * ONES, rtol=0)


def test_raises():
    if is_second_run("raises"):
        raise SystemExit("second \x1b[31mrun")
    assert_allclose(ONES, NEXT, rtol=0)


def test_sleeps(logged):
    time.sleep(600 * is_second_run("sleeps"))
    assert_allclose(ONES, NEXT, rtol=0)


def test_grows(logged):
    blocks = []
    while RUNS["grows"] and len(blocks) < 200:
        blocks.append(np.ones(2**20))
        time.sleep(0.005)
    RUNS["grows"] += 1
    assert_allclose(ONES, NEXT, rtol=0)


def test_breaks_the_analysis():
    assert_allclose(ONES.astype(np.longdouble), NEXT, rtol=0)


def test_not_numerical(logged):
    assert "rounding" in ["bug"]


@pytest.mark.xfail
def test_expected_to_fail(logged):
    assert_allclose(ONES, NEXT, rtol=0)


def test_after_all_that():
    assert_allclose(ONES, NEXT, rtol=0)
