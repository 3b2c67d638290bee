"""`--scheduler`: the work on a Dask cluster. No other module imports Dask.

Each task hands its request to a child process. A task that killed its Dask worker would be tried on
three more, take other tasks with it, and need a nanny. A child needs no setting of the cluster.
"""

import asyncio
import logging
import threading
import uuid
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..._core.errors import InputError, describe
from .processes import ChildPool, Reply, Request, Service, Workers

_CONNECT_SECONDS = 10  # a scheduler that is up answers within one
_WORKER_SECONDS = 60  # workers that were started with the command have this long to join
# Tasks in flight for each thread: enough to hide the round trip, and few enough that a worker
# meets each op's samples together, and makes them once.
_AHEAD = 4


@dataclass(frozen=True)
class Job:
    run: str  # tells one command's children from another's on a shared cluster
    service: Service
    folder: str  # the user's


# On a Dask worker. A closed pool stays, so that a task that comes late starts no child.
_pools: dict[Job, ChildPool] = {}
_accelerator = threading.Lock()  # so that its threads share one child


def _pool(job: Job) -> ChildPool:
    return _pools.setdefault(job, ChildPool(job.service, job.folder))


def _ask(request: Request, job: Job) -> Reply:
    with _accelerator if job.service.is_on_accelerator else nullcontext():
        return _pool(job).ask(request)


def _close(job: Job) -> None:
    _pool(job).close()


@dataclass(frozen=True)
class Cluster:
    client: Any
    job: Job

    def ask_each(self, request: Request) -> dict[str, Reply]:
        futures = {
            worker: self.client.submit(_ask, request, self.job, workers=[worker], pure=False)
            for worker in self.client.nthreads()
        }
        return {worker: future.result() for worker, future in futures.items()}

    def ask_all(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        from distributed import as_completed

        waiting, running = iter(enumerate(requests)), as_completed()
        positions: dict[str, int] = {}

        def top_up() -> None:
            room = _AHEAD * max(sum(self.client.nthreads().values()), 1) - len(positions)
            for position, request in islice(waiting, max(room, 0)):
                future = self.client.submit(_ask, request, self.job, pure=False)
                positions[future.key] = position
                running.add(future)

        top_up()
        for batch in running.batches():
            for future in batch:
                yield positions.pop(future.key), future.result()
            top_up()


@contextmanager
def cluster_workers(service: Service, address: str) -> Iterator[Workers]:
    try:
        from distributed import KilledWorker
    except ImportError as error:
        raise InputError(
            f"--scheduler needs Dask's distributed, which cannot be imported ({describe(error)})."
            " Install closecall[cluster], as in: pip install '.[cluster]'; or leave --scheduler"
            " out to run on this machine"
        ) from error
    job = Job(uuid.uuid4().hex, service, str(Path.cwd()))
    with _quiet(), _connect(address) as client:
        _check_workers(client, address)
        try:
            yield Cluster(client, job)
        except (CancelledError, KilledWorker, OSError) as error:
            raise InputError(
                f"the cluster failed ({describe(error)}); run the same command again to resume"
            ) from error
        finally:
            with suppress(Exception):  # a cluster that is gone has no children left
                client.run(_close, job, on_error="ignore")


def _connect(address: str) -> Any:
    from distributed import Client

    try:
        return Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"the scheduler {address} cannot be reached ({describe(error)}). Give the address that"
            " `dask scheduler` printed, or leave --scheduler out to run on this machine"
        ) from error


def _check_workers(client: Any, address: str) -> None:
    try:
        client.wait_for_workers(1, timeout=_WORKER_SECONDS)
    except asyncio.TimeoutError as error:
        raise InputError(
            f"the scheduler {address} has no workers; start some with `dask worker {address}`"
        ) from error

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
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
