import os
from pathlib import Path

import numpy as np
import pytest

os.environ["SUFFIXES"] = os.environ.get("SUFFIXES", "") + "x"
DRAWN = np.random.rand(64)


def pytest_addoption(parser):
    parser.addoption("--scale", type=float)


@pytest.fixture(scope="session")
def in_conftest():
    return DRAWN


def pytest_runtest_logreport(report):
    if report.when == "call":
        write("report")


def pytest_sessionfinish():
    write("finish")


def pytest_unconfigure():
    write("unconfigure")


def write(event):
    with Path("events.txt").open("a") as file:
        print(event, file=file)
