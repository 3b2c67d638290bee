"""Watch the ordinary run, and have the second runs made once it is over.

By then every outcome is settled, and they happen in another process, so none can change one.
"""

import itertools
import os
import pickle
import sys
import time
from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

import pytest

from .._core.errors import InputError, describe
from .._core.importing import unsupported
from .._precision import parse_precision
from .protocol import Invocation, RerunResults, RerunTest, Settings, address_of
from .random_state import StartStates, last_seed, save_at_import
from .reporting import KEY, TROUBLE, WORKER_OUTPUT, Reporting
from .rerun.checksums import input_checksums
from .rerun.failure import Failure, may_be_numerical

_INVOCATION = pytest.StashKey[Invocation]()
# Budget: a child is stuck if it takes a minute, and ten times as long as here, to collect.
_START_SECONDS, _START_TIMES = 60.0, 10


def invocation_of(config: pytest.Config) -> Invocation:
    """As the process is when this is first called."""
    if _INVOCATION not in config.stash:
        given = config.invocation_params
        config.stash[_INVOCATION] = invocation = Invocation(
            pid=os.getpid(),
            args=[str(each) for each in given.args],
            argv=list(sys.argv),
            folder=given.dir,
            environment=dict(os.environ),
            path=[str(each) for each in sys.path],
            plugins=dict(map(_pickled, given.plugins or ())),
            at_import={},
        )
        config.add_cleanup(save_at_import(invocation.at_import))
    return config.stash[_INVOCATION]


def _pickled(plugin: object) -> tuple[str, bytes]:
    plugin = plugin.__name__ if isinstance(plugin, ModuleType) else plugin
    name = plugin if isinstance(plugin, str) else type(plugin).__qualname__
    with suppress(Exception):  # the child says that it lacks this one, if that matters
        return name, pickle.dumps(plugin)
    return name, b""


def register(config: pytest.Config) -> None:
    """Check the flags before any test runs, and start the parts that this process needs."""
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


class FirstRun:
    def __init__(
        self, config: pytest.Config, settings: Settings, reporting: Reporting | None
    ) -> None:
        self._config, self._settings, self._reporting = config, settings, reporting
        self._invocation, self._began = invocation_of(config), time.monotonic()
        self._states = StartStates(self._invocation.at_import)
        self._passed: dict[tuple[str, ...], RerunTest] = {}
        self._failures: list[tuple[pytest.TestReport, RerunTest, Failure]] = []
        worker = getattr(config, "workerinput", {}).get("workerid", "")
        self._keys = (f"{worker}:{number}" for number in itertools.count())
        config.pluginmanager.register(self._states, "closecall-start-states")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        self._states.begin(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "call" and (report.failed or self._settings.audits):
            try:
                self._note(item, call, report)
            except Exception as error:  # noqa: BLE001 - as from an exception that cannot be printed
                setattr(report, TROUBLE, describe(error))
        return report

    def _note(
        self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        if not ("torch" in sys.modules or "numpy" in sys.modules):
            return
        error = call.excinfo.value if report.failed and call.excinfo else None
        if not (report.passed or (error is not None and may_be_numerical(error))):
            return
        start = self._states.current
        start.seed = last_seed()
        test = RerunTest(item.nodeid, address_of(item), start, call.duration, input_checksums(item))
        if error is None:
            self._passed[test.address] = test
        else:
            setattr(report, KEY, key := next(self._keys))
            self._failures.append((report, test, Failure.of(key, error)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        collecting = time.monotonic() - self._began
        self._invocation.start_seconds = _START_SECONDS + _START_TIMES * collecting
        try:
            result = yield
        except session.Failed:  # as after -x
            self._run_again()
            raise
        self._run_again()
        return result

    def _run_again(self) -> None:
        failed: dict[tuple[str, ...], RerunTest] = {}
        for report, test, failure in self._failures:
            if report.failed:  # another plugin may have made it a retry, or an expected failure
                failed.setdefault(test.address, test).failures.append(failure)
        passed = [test for test in self._passed.values() if test.address not in failed]
        if not (failed or passed):
            return
        results = RerunResults(passed=len(passed))
        try:
            from .supervisor import Supervisor

            if (torch := sys.modules.get("torch")) and (reason := unsupported(torch)):
                results.stopped = f"closecall {reason}"
            else:
                supervisor = Supervisor(self._config, self._settings, self._as_resolved(), results)
                supervisor.run([*failed.values(), *_in_turns(passed)])
        except KeyboardInterrupt:
            results.stopped = "the analysis was interrupted"
        except Exception as error:  # noqa: BLE001 - the run's outcome must stand
            results.stopped = f"the analysis crashed ({describe(error)})"
        if self._reporting:
            self._reporting.results.add(results)
        else:
            vars(self._config)["workeroutput"][WORKER_OUTPUT] = pickle.dumps(results)

    def _as_resolved(self) -> Invocation:
        """A plugin may have chosen an option's value at random, as for a seed."""
        options = vars(self._config.option).items()
        return replace(
            self._invocation,
            options={name: v for name, v in options if type(v) in (bool, int, float, str)},
            workerinput=getattr(self._config, "workerinput", None),
        )


def _in_turns(tests: list[RerunTest]) -> list[RerunTest]:
    """Every function gets a turn before any gets a second, in case the budget runs out."""
    turns: Counter[str] = Counter()

    def turn(test: RerunTest) -> int:
        function = test.nodeid.partition("[")[0]
        turns[function] += 1
        return turns[function]

    return sorted(tests, key=turn)
