import json
import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from closecall._workflows.sweep.worker.serve import Server

TESTS = Path(__file__).parents[1]
sys.path.append(str(TESTS))

from command_line import in_process  # noqa: E402

BACKENDS = Path(__file__).with_name("faulty_backends.py")
CLOSECALL = [sys.executable, "-m", "closecall"]


def backend(name):
    return f"{BACKENDS}:{name}"


# A sweep with failures and passes, but with neither a crash nor a hang.
CALM = ["--backend", backend("unruly"), "--ops", "exp,log,tanh,sin,logsumexp", "--samples", "3"]


class Inline(Server):
    """The real worker without its process, which takes seconds to start; so with no timeout."""

    def __init__(self, target):
        super().__init__(target, channel=None)

    def send(self, **fields):
        self.reply |= json.loads(json.dumps(fields))

    def step(self, name):
        self.send(step=name)

    def ask(self, request):
        self.reply = {}
        with warnings.catch_warnings(action="ignore"):
            self.send(**self.answer(request), done=True)
        return self.reply

    def ask_each(self, request):
        return {"inline": self.ask(request)}

    def ask_all(self, requests):
        return enumerate(map(self.ask, requests))


def inline(*words, cwd):
    """The command and its worker, both in this process."""
    with mock.patch("closecall._cli.sweep.local_workers", lambda to, _: nullcontext(Inline(to))):
        return in_process(*words, cwd=cwd)


def spawned(*words, cwd, env=None):
    command = [*CLOSECALL, *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def result_of(run):
    assert run.returncode in (0, 1), run.stderr
    return json.loads(run.stdout)


def swept(*words, cwd):
    return result_of(inline("sweep", *words, "--json", cwd=cwd))
