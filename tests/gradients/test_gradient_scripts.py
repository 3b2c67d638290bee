"""The example, in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def output_of(*arguments):
    run = subprocess.run(
        [sys.executable, *arguments], cwd=HERE.parent, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_the_example_gives_its_verdicts():
    output = output_of(HERE.parents[1] / "examples" / "gradients.py")
    assert re.findall(r"^closecall(?:: |\.)([\w, -]*\w)", output, re.MULTILINE) == [
        "bug, zero-gradient",
        "ill-posed, random",
        "bug, non-finite",
        "bug, non-finite",
        "rounding, nondeterministic",
        "bug, race",
        "precision-loss, float32",
        "InputError",
        "rounding",
        "InputError",
    ]
    assert "gradcheck: passes" not in output
