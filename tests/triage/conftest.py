import gc
import io
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from triage_tools import PLAIN_ENVIRONMENT

from closecall._cli.app import app

FAILING = Path(__file__).parent / "failing"


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    """A folder of real logs, from one run of the failing suites."""
    folder = tmp_path_factory.mktemp("logs")
    for suite in FAILING.glob("*_suite.py"):
        shutil.copy(suite, folder / f"test_{suite.name.replace('_suite', '')}")
    command = [sys.executable, os.fspath(FAILING / "make_logs.py")]
    subprocess.run(command, cwd=folder, env=PLAIN_ENVIRONMENT, check=True)
    return folder


@pytest.fixture
def command(capfd, monkeypatch):
    """`closecall triage` in this process: its exit status, standard output and standard error."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        stdout = os.dup(1)
        try:
            with redirect_stdout(sys.stdout), pytest.raises(SystemExit) as ended:
                app(["triage", *map(os.fspath, arguments)])
        finally:  # a command leaves these changed, since its process ends
            os.dup2(stdout, 1)
            os.close(stdout)
            gc.unfreeze()
        return ended.value.code, *capfd.readouterr()

    return run
