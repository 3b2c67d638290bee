import json
import subprocess
import sys
from pathlib import Path

BACKENDS = Path(__file__).with_name("faulty_backends.py")
CLOSECALL = [sys.executable, "-m", "closecall"]


def backend(name):
    return f"{BACKENDS}:{name}"


def closecall(*words, cwd):
    return subprocess.run([*CLOSECALL, *map(str, words)], cwd=cwd, capture_output=True, text=True)


def swept(*words, cwd):
    run = closecall("sweep", *words, "--json", cwd=cwd)
    assert run.returncode in (0, 1), run.stderr
    return json.loads(run.stdout)
