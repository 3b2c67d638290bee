"""Try the plugin on someone else's test suite, with its tolerances tightened until tests fail.

    python benchmarks/tightened.py REPORT.json [PYTEST ARGUMENTS ...]

Run it in the suite's folder. The suite runs without and with the flag, every tolerance divided by
10,000 and every generator seeded before each test. It prints how the failures were judged and
lists those called a fault. It fails if an outcome changed, if the analysis crashed, or if under
80% of the numerical failures were decided.

It is also the pytest plugin that does the tightening.
"""

import inspect
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from functools import wraps
from pathlib import Path
from xml.etree import ElementTree

import pytest

FACTOR, MIN_DECIDED = 1e-4, 0.8


def pytest_configure():
    import numpy as np
    import torch
    from torch.testing._comparison import TensorLikePair

    def tighter_pair(pair, *args, compare=TensorLikePair._compare_regular_values_close, **options):
        options |= {"rtol": options["rtol"] * FACTOR, "atol": options["atol"] * FACTOR}
        pair.rtol, pair.atol = options["rtol"], options["atol"]
        return compare(pair, *args, **options)

    def allclose(input, other, rtol=1e-5, atol=1e-8, equal_nan=False, original=torch.allclose):
        return original(input, other, rtol * FACTOR, atol * FACTOR, equal_nan)

    TensorLikePair._compare_regular_values_close = tighter_pair
    torch.allclose = allclose
    for owner, name in ((np, "allclose"), (np.testing, "assert_allclose")):
        setattr(owner, name, tighter(owner, name))


def tighter(owner, name):
    import numpy as np

    original = getattr(owner, name)
    home = np._core.numeric if owner is np else np.testing._private.utils

    @wraps(original)
    def compare(*args, **kwargs):
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        for key in ("rtol", "atol"):
            bound.arguments[key] *= FACTOR
        return getattr(home, name)(*bound.args, **bound.kwargs)

    return compare


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    seed_everything()


@pytest.hookimpl(tryfirst=True)
def pytest_collectstart():
    seed_everything()


def seed_everything():
    """So that the two runs have the same outcomes."""
    import numpy as np
    import torch

    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def outcomes(arguments):
    with tempfile.TemporaryDirectory() as folder:
        junit = Path(folder, "junit.xml")
        paths = [str(Path(__file__).parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        command = [sys.executable, "-m", "pytest", "-p", "tightened", "-p", "no:cacheprovider"]
        done = subprocess.run(
            [*command, f"--junitxml={junit}", "--tb=line", *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONHASHSEED": "0"},
            capture_output=True,
            check=False,
        )
        cases = ElementTree.parse(junit).iter("testcase")
        endings = ("failure", "error", "skipped")
        return done.returncode, {
            (case.get("classname"), case.get("name")): [c.tag for c in case if c.tag in endings]
            for case in cases
        }


def main():
    report, *arguments = sys.argv[1:]
    plain, flagged = outcomes(arguments), outcomes([*arguments, f"--closecall-json={report}"])
    failures = json.loads(Path(report).read_text())["failures"]
    numerical = [each for each in failures if each["evidence"]["finding"] != "no_comparison"]
    kinds = Counter(each["kind"] for each in numerical)
    crashes = sum("crashed" in each["summary"] for each in failures)
    for each in numerical:
        if each["kind"] != "rounding":
            print(f"{each['test']}: {each['kind']}, {each['cause']}: {each['summary']}")
    decided = 1 - kinds["undecided"] / max(len(numerical), 1)
    holds = plain == flagged and not crashes and decided >= MIN_DECIDED
    print(
        f"{len(plain[1])} tests, {len(failures)} failures, {len(numerical)} numerical:"
        f" {dict(kinds)}; decided {decided:.0%}, crashes {crashes},"
        f" outcomes {'the same' if plain == flagged else 'CHANGED'}: {'PASS' if holds else 'FAIL'}"
    )
    return not holds


if __name__ == "__main__":
    sys.exit(main())
