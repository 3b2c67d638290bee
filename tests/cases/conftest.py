import contextlib
import io
import os
import runpy
import subprocess
import sys
from dataclasses import dataclass

import pytest

collect_ignore = ["version_1"]

WITHOUT = """
import runpy, sys

class Missing:
    def find_spec(self, name, path, target=None, missing=sys.argv[1]):
        if name == missing:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Missing())
sys.argv = sys.argv[2:]
run = runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module
run(sys.argv[0], run_name="__main__")
"""


@dataclass
class Shown:
    status: int
    output: str
    source: str
    names: dict


@pytest.fixture
def run_script():
    """Run a case's script in this process. `names` holds its functions."""

    def run(folder):
        path, output = folder / "repro.py", io.StringIO()
        with contextlib.redirect_stdout(output), pytest.raises((SystemExit, AssertionError)) as end:
            runpy.run_path(str(path), run_name="__main__")
        source = path.read_text(encoding="utf-8")
        names = {"__name__": "repro", "__file__": str(path)}
        exec(source, names)
        if end.type is AssertionError:
            return Shown(1, f"{output.getvalue()}{end.value}", source, names)
        return Shown(end.value.code, output.getvalue(), source, names)

    return run


@pytest.fixture(scope="session")
def python():
    """Run a file or a module in a new interpreter, in which one package cannot be imported."""

    def run(*arguments, without="nothing", cwd=None):
        return subprocess.run(
            [sys.executable, "-c", WITHOUT, without, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {"OMP_NUM_THREADS": "1", "COLUMNS": "200"},
            capture_output=True,
            text=True,
            check=False,
        )

    return run
