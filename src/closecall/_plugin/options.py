"""The plugin's entry point. pytest imports it in every run, so it imports next to nothing."""

from __future__ import annotations  # so that an old pytest can at least load it

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("closecall", "rounding or bug? (closecall)").addoption
    add(
        "--closecall",
        action="store_true",
        help="Run each test that fails a numerical comparison again, and give a verdict.",
    )
    add("--closecall-json", metavar="FILE", help="The same, and write the verdicts to FILE.")
    add(
        "--closecall-save",
        metavar="DIR",
        help="The same, and save each failure in DIR as a case, with a script that shows it.",
    )
    add(
        "--closecall-audit",
        action="store_true",
        help="The same, and run passing tests again to find tolerances that are too loose or"
        " too tight.",
    )
    add(
        "--closecall-precision",
        metavar="NAME",
        default="auto",
        help="What a correct kernel may do: auto (the default), default, strict, tf32, cuda or"
        " tpu. Names combine, as in cuda+tf32.",
    )
    add(
        "--closecall-seconds",
        metavar="N",
        type=float,
        default=180.0,
        help="Time for one failure: its second run and its analysis. Default: 180.",
    )
    add(
        "--closecall-audit-seconds",
        metavar="N",
        type=float,
        default=300.0,
        help="Time for the whole audit, in each process. Default: 300.",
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
        from .settings import register

        register(config)
