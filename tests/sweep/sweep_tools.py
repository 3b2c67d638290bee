import json
import subprocess
import sys
from pathlib import Path

from command_line import in_process

TESTS = Path(__file__).parents[1]
BACKENDS = Path(__file__).with_name("faulty_backends.py")
CLOSECALL = [sys.executable, "-m", "closecall"]


def backend(name):
    return f"{BACKENDS}:{name}"


# A sweep with failures and passes, but with neither a crash nor a hang.
CALM = ["--backend", backend("unruly"), "--ops", "exp,log,tanh,sin,logsumexp", "--samples", "3"]


def spawned(*words, cwd, env=None):
    command = [*CLOSECALL, *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def result_of(run):
    assert run.returncode in (0, 1), run.stderr
    return json.loads(run.stdout)


def swept(*words, cwd):
    return result_of(in_process("sweep", *words, "--json", cwd=cwd))
