import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from triage_tools import PLAIN_ENVIRONMENT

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
