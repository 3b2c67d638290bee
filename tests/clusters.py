"""A real Dask cluster on this machine's loopback address."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil


def until(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


@contextmanager
def dask_cluster(folder):
    """The scheduler's address, and the processes of two workers."""

    def start(*words):
        command = [sys.executable, "-m", "dask", *words, "--scheduler-file", "scheduler.json"]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        process = stack.enter_context(subprocess.Popen(command, cwd=folder))
        stack.callback(process.terminate)
        return psutil.Process(process.pid)

    def address():
        file = folder / "scheduler.json"
        return file.exists() and file.read_text().endswith("}") and json.loads(file.read_text())

    with ExitStack() as stack:
        start("scheduler", "--port", "0")
        scheduler = until(address)["address"]
        yield scheduler, [start("worker", "--no-nanny", "--nthreads", count) for count in "12"]
