"""The plugin's entry point. pytest imports it in every run, so it imports next to nothing."""

from __future__ import annotations  # so that an old pytest can at least load it

import pytest

_OLDEST_PYTEST = 8  # the first to require a pluggy with `wrapper=True` hooks
_SETTINGS = [f"--closecall-{name}" for name in ("precision", "seconds", "audit-seconds", "memory")]


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("closecall", "rounding or bug? (closecall)").addoption
    add(
        "--closecall",
        action="store_true",
        help="Run each test that fails a numerical comparison again, and give a verdict.",
    )
    add("--closecall-json", metavar="FILE", help="As --closecall, and write the verdicts to FILE.")
    add(
        "--closecall-save",
        metavar="DIR",
        help="As --closecall, and save each failure in DIR, with a script that shows it.",
    )
    add(
        "--closecall-audit",
        action="store_true",
        help="As --closecall, and run passing tests again to find tolerances that are too loose"
        " or too tight.",
    )
    add(
        "--closecall-precision",
        metavar="NAME",
        default="auto",
        help="The contract, which says what a correct kernel may do, such as strict, tf32 or"
        " cuda. Names combine, as in cuda+tf32. Default: auto, which follows the device and"
        " PyTorch's flags.",
    )
    add(
        "--closecall-seconds",
        metavar="N",
        type=float,
        default=180.0,  # a failure of 64M elements was seen to take 100
        help="Seconds for one failure: its second run and its analysis. Default: 180.",
    )
    add(
        "--closecall-audit-seconds",
        metavar="N",
        type=float,
        default=300.0,  # what a CI job can spare
        help="Seconds for the whole audit, in each process. Default: 300.",
    )
    add(
        "--closecall-memory",
        metavar="GB",
        type=float,
        help="Memory that a second run and its analysis may add to the process. Default: 80%% of"
        " what is free, shared among xdist's workers.",
    )


def pytest_configure(config: pytest.Config) -> None:
    option = config.option
    if option.closecall or option.closecall_json or option.closecall_audit or option.closecall_save:
        if int(pytest.__version__.partition(".")[0]) < _OLDEST_PYTEST:
            raise pytest.UsageError(
                f"--closecall needs pytest {_OLDEST_PYTEST} or later, not {pytest.__version__}"
            )
        from .settings import register

        register(config)
        return
    # In a configuration file these may wait for a run with the flag. Typed, they are a slip.
    for typed in config.invocation_params.args:
        if (flag := str(typed).partition("=")[0]) in _SETTINGS:
            raise pytest.UsageError(f"{flag} does nothing without --closecall")
