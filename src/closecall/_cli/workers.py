"""--workers, --scheduler and --timeout, for the commands that run kernels in child processes."""

from contextlib import AbstractContextManager

from .._core.errors import InputError
from .._workflows.workers.cluster import cluster_workers
from .._workflows.workers.processes import Service, Workers, local_workers

_MAX_SECONDS = 86_400  # timers overflow far beyond this


def workers_for(
    service: Service, scheduler: str | None, count: int | None
) -> AbstractContextManager[Workers]:
    if count is not None and (scheduler is not None or count < 1):
        raise InputError("--workers takes a number above 0, and is not for a --scheduler")
    return cluster_workers(service, scheduler) if scheduler else local_workers(service, count)


def checked_seconds(option: str, seconds: float) -> float:
    if not 0 < seconds <= _MAX_SECONDS:
        raise InputError(f"{option} takes seconds, up to {_MAX_SECONDS:,}; not {seconds:g}")
    return seconds
