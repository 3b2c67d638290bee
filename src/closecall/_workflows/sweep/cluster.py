"""Dask: a local cluster or the team's own, and tasks on it in order."""

import logging
import uuid
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..._core.errors import InputError, describe
from . import processes
from .plan import Target
from .processes import Job, Reply

_CONNECT_SECONDS = 10  # a scheduler that is up answers within one
_WORKER_SECONDS = 60  # workers that were started with the sweep have this long to join
# Tasks in flight for each thread: enough to hide the round trip, and few enough that a worker
# meets each op's samples together, and makes them once.
_AHEAD = 4
# Measured: 0.45 GB for PyTorch and OpInfo, and up to 3 GB at the largest 16-bit samples.
_WORKER_BYTES = 3e9


@dataclass(frozen=True)
class Cluster:
    client: Any
    job: Job

    def ask_each(self, request: Reply) -> dict[str, Reply]:
        """Each worker's reply, by its address."""
        futures = {
            worker: self.client.submit(
                processes.ask, request, self.job, workers=[worker], pure=False
            )
            for worker in self.client.nthreads()
        }
        return {worker: future.result() for worker, future in futures.items()}

    def ask_all(self, requests: Sequence[Reply]) -> Iterator[tuple[int, Reply]]:
        """Each request's position and its reply, as they come."""
        from distributed import as_completed

        waiting, running = iter(enumerate(requests)), as_completed()
        positions: dict[str, int] = {}

        def top_up() -> None:
            room = _AHEAD * max(sum(self.client.nthreads().values()), 1) - len(positions)
            for position, request in islice(waiting, max(room, 0)):
                future = self.client.submit(processes.ask, request, self.job, pure=False)
                positions[future.key] = position
                running.add(future)

        top_up()
        for batch in running.batches():
            for future in batch:
                yield positions.pop(future.key), future.result()
            top_up()


@contextmanager
def connected(target: Target, scheduler: str | None, workers: int | None) -> Iterator[Cluster]:
    try:
        from distributed import KilledWorker
    except ImportError as error:
        raise InputError(
            "a sweep needs Dask's distributed, which is not installed. Install closecall with its"
            " extra, as in: pip install '.[sweep]'"
        ) from error
    job = Job(uuid.uuid4().hex, target, str(Path.cwd()))
    with ExitStack() as stack:
        stack.enter_context(_quiet())
        client = _remote(scheduler, stack) if scheduler else _local(workers, stack)
        stack.callback(_end, client, job.sweep)
        try:
            yield Cluster(client, job)
        except (CancelledError, KilledWorker, OSError) as error:
            raise InputError(
                f"the cluster failed ({describe(error)}); run the same command again to resume"
            ) from error


def _end(client: Any, sweep: str) -> None:
    with suppress(Exception):  # a cluster that is gone has no children left
        client.run(processes.end, sweep, on_error="ignore")


def _local(workers: int | None, stack: ExitStack) -> Any:
    """The workers only watch their children, so threads will do."""
    import dask.config
    from distributed import Client, LocalCluster

    stack.enter_context(dask.config.set({"distributed.worker.profile.enabled": False}))
    cluster = LocalCluster(
        n_workers=workers or _default_workers(),
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )
    return stack.enter_context(Client(stack.enter_context(cluster)))


def _default_workers() -> int:
    from dask.system import CPU_COUNT
    from distributed.system import MEMORY_LIMIT

    return int(max(min(CPU_COUNT, MEMORY_LIMIT // _WORKER_BYTES), 1))


def _remote(address: str, stack: ExitStack) -> Any:
    from distributed import Client

    try:
        client = stack.enter_context(Client(address, timeout=_CONNECT_SECONDS))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"the scheduler {address} cannot be reached ({describe(error)}). Give the address that"
            " `dask scheduler` printed, or leave --scheduler out to sweep on this machine"
        ) from error
    try:
        client.wait_for_workers(1, timeout=_WORKER_SECONDS)
    except TimeoutError as error:
        raise InputError(
            f"the scheduler {address} has no workers; start some with `dask worker {address}`"
        ) from error
    _check_installed(client)
    return client


def _check_installed(client: Any) -> None:
    # Nested, so that it is sent whole to a worker that cannot import this module.
    def installed() -> str | None:
        import importlib.metadata

        try:
            return importlib.metadata.version("closecall")
        except importlib.metadata.PackageNotFoundError:
            return None

    for worker, version in client.run(installed).items():
        if version != installed():
            has = f"closecall {version}" if version else "no closecall"
            raise InputError(f"the worker {worker} has {has}; install {installed()} on every one")


@contextmanager
def _quiet() -> Iterator[None]:
    """Dask logs each start and stop. What matters of that is raised."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
