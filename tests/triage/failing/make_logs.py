"""Run the failing suites in the current folder in every style, importing torch only once."""

import gc
import os
import sys
import unittest
from pathlib import Path

import pytest

BOTH = ["test_kernels.py", "test_arrays.py"]
RUNS = {
    "auto": [*BOTH, "--junitxml=junit.xml"],
    "long": [*BOTH, "--tb=long", "--showlocals"],
    "short": [*BOTH, "--tb=short", "-v", "-rA"],
    "line": [*BOTH, "--tb=line"],
    "native": [*BOTH, "--tb=native"],
    "quiet": [*BOTH, "--tb=short", "-q"],
    "uncaptured": [*BOTH, "--tb=short", "-v", "-s"],
    "colour": [*BOTH, "--tb=short", "-v", "--color=yes"],
    "untruncated": [*BOTH, "--tb=no", "-vv"],
    "no": [*BOTH, "--tb=no"],
    "dots": [*BOTH, "--tb=no", "-rN", "-q"],
    "green": [*BOTH, "-k", "passes or gap", "-v", "-s", "-rA", "--xfail-tb"],
    "xdist": ["test_arrays.py", "-p", "xdist", "-n", "1", "-v"],
    "opinfo": ["test_ops.py", "--tb=native"],
}

gc.disable()
sys.path.insert(0, ".")
with Path("unittest.log").open("w") as log:
    suite = unittest.defaultTestLoader.loadTestsFromName("test_ops")
    unittest.TextTestRunner(log, verbosity=2).run(suite)
for name, arguments in RUNS.items():
    gc.freeze()  # each run ends with full collections, which would walk all of torch
    with Path(f"{name}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        pytest.main([*arguments, "-p", "no:cacheprovider"])
        sys.stdout.flush()
os._exit(0)  # spares a second of tearing torch down
