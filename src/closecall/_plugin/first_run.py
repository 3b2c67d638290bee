"""Watch the ordinary run, and start the second runs once it is over.

By then every outcome is settled, so nothing that a second run does can change one.
"""

import itertools
import os
import pickle
import sys
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

from .._core.errors import describe
from . import random_state
from .random_state import Start, Starts
from .rerun.failure import Stack, chain_of, digests_of, failing_stacks, may_be_numerical
from .results import Results
from .settings import Settings

if TYPE_CHECKING:
    from .reporting import Reporting

KEY = "closecall_key"  # an attribute of a report, which pytest-xdist carries over
OUTPUT = "closecall"


@dataclass(frozen=True)
class Failure:
    key: str
    stacks: list[Stack]
    message: str
    digests: dict[str, float]

    @classmethod
    def of(cls, key: str, error: BaseException) -> "Failure":
        message = "\n".join(map(str, chain_of(error)))
        return cls(key, failing_stacks(error), message, digests_of(error))

    def is_at(self, other: "Failure") -> bool:
        """Outer frames may be those of plugins that only the first run has."""
        return [stack[:1] for stack in self.stacks] == [stack[:1] for stack in other.stacks]


@dataclass
class Test:
    item: pytest.Item
    start: Start
    seconds: float = 0.0
    failures: list[Failure] = field(default_factory=list)  # several, if it has subtests


class FirstRun:
    def __init__(
        self, config: pytest.Config, settings: Settings, reporting: "Reporting | None"
    ) -> None:
        self._config, self._settings, self._reporting = config, settings, reporting
        self._starts = Starts()
        self._passed: list[Test] = []
        self._failures: list[tuple[pytest.TestReport, Test, Failure]] = []
        worker = getattr(config, "workerinput", {}).get("workerid", "")
        self._keys = (f"{worker}:{number}" for number in itertools.count())
        config.pluginmanager.register(self._starts, "closecall-starts")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        self._starts.begin(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "call" and (report.failed or self._settings.audits):
            try:
                self._note(item, call, report)
            except Exception as error:  # noqa: BLE001 - as from an exception that cannot be printed
                report.closecall_trouble = describe(error)  # type: ignore[attr-defined]
        return report

    def _note(
        self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        if not ("torch" in sys.modules or "numpy" in sys.modules):
            return
        test = Test(item, self._starts.current, call.duration)
        test.start.seed = random_state.last_seed()
        if report.passed and not (self._passed and self._passed[-1].item is item):
            self._passed.append(test)
        elif report.failed and call.excinfo and may_be_numerical(call.excinfo.value):
            setattr(report, KEY, key := next(self._keys))
            self._failures.append((report, test, Failure.of(key, call.excinfo.value)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        try:
            result = yield
        except session.Failed as failed:  # as after -x
            stop = failed
        else:
            self._run_again()
            return result
        self._run_again()  # out here, or `stop` would be the context of all that the tests raise
        raise stop

    def _run_again(self) -> None:
        by_item: dict[pytest.Item, Test] = {}
        for report, test, failure in self._failures:
            if report.failed:  # another plugin may have made it a retry, or an expected failure
                by_item.setdefault(test.item, test).failures.append(failure)
        failed = list(by_item.values())
        passed = [test for test in self._passed if test.item not in by_item]
        if not (failed or passed):
            return
        self._config.pluginmanager.unregister(self)
        results = Results()
        try:
            from .last_resort import finish_and_exit, on_crash
            from .second_run import SecondRun

            def give_up(reason: str) -> None:
                results.stopped = reason
                if self._reporting is None:  # xdist goes on without a worker that has died
                    os._exit(1)
                self._reporting.add(results)
                finish_and_exit((failed or passed)[0].item.session)

            with on_crash(give_up):
                SecondRun(self._config, self._settings, self._starts, results, give_up).run(
                    failed, passed
                )
        except (KeyboardInterrupt, pytest.exit.Exception):
            results.stopped = "the analysis was interrupted"
        except Exception as error:  # noqa: BLE001 - the run's outcome must stand
            results.stopped = f"the analysis crashed ({describe(error)})"
        if self._reporting:
            self._reporting.add(results)
        else:
            self._config.workeroutput[OUTPUT] = pickle.dumps(results)  # type: ignore[attr-defined]
