"""Check the flags before any test runs, and start the parts that this process needs."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from .._core.errors import InputError
from .._precision import PrecisionSpec, parse_precision


@dataclass(frozen=True)
class Settings:
    precision: PrecisionSpec
    json: Path | None
    audits: bool
    seconds: float
    audit_seconds: float
    memory: float | None  # in bytes
    save: Path | None  # not checked here: a case that cannot be written must not stop the run


def register(config: pytest.Config) -> None:
    from .first_run import FirstRun
    from .reporting import Reporting

    settings = _settings(config)
    reporting = None if hasattr(config, "workerinput") else Reporting(config, settings)
    if reporting:
        config.pluginmanager.register(reporting, "closecall-reporting")
    config.pluginmanager.register(FirstRun(config, settings, reporting), "closecall-first-run")


def _settings(config: pytest.Config) -> Settings:
    option = config.option
    try:
        precision = parse_precision(option.closecall_precision)
    except InputError as error:
        raise pytest.UsageError(f"--closecall-precision: {error}") from error
    for name in ("seconds", "audit_seconds", "memory"):
        if (amount := getattr(option, f"closecall_{name}")) is not None and not amount > 0:
            flag = f"--closecall-{name.replace('_', '-')}"
            raise pytest.UsageError(f"{flag} must be above 0, not {amount:g}")
    json = option.closecall_json and config.invocation_params.dir / option.closecall_json
    if json and (json.is_dir() or json.suffix == ".py"):
        raise pytest.UsageError(
            f"--closecall-json needs a file to write, and {option.closecall_json} is"
            f" {'a folder' if json.is_dir() else 'Python source'}"
        )
    return Settings(
        precision,
        json or None,
        option.closecall_audit,
        option.closecall_seconds,
        option.closecall_audit_seconds,
        option.closecall_memory and option.closecall_memory * 1e9,
        config.invocation_params.dir / option.closecall_save if option.closecall_save else None,
    )
