"""Run tests again, out of sight of pytest's reports, and judge what they compare."""

import gc
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

import pytest
from _pytest import assertion  # noqa: PLC2701
from _pytest.runner import runtestprotocol  # noqa: PLC2701

from .._core.budget import OverBudget
from .._core.errors import describe
from .._core.finding import Finding
from . import audit, verdicts
from .first_run import Failure, Test
from .progress import Progress
from .random_state import Starts
from .rerun.listener import Check, Listener
from .rerun.patching import patch
from .results import Results
from .settings import Settings
from .watchdog import Watchdog, default_memory

# Subtests report through these while the test runs.
_MUTED = ("pytest_runtest_logreport", "pytest_exception_interact")
# A loop makes the same comparison many times. The first few speak for it.
_AUDITS_PER_LINE = 3


class SecondRun:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        starts: Starts,
        results: Results,
        give_up: Callable[[str], None],
    ) -> None:
        self._config, self._settings = config, settings
        self._starts, self._results = starts, results
        workers = getattr(config, "workerinput", {}).get("workercount", 1)
        self._watchdog = Watchdog(settings.memory or default_memory(workers), give_up)
        self._listener = Listener(settings.precision)
        self._waiting: list[Failure] = []
        self._instead: str | None = None  # what the test raised, if not what it did before
        self._audited: Counter[object] = Counter()

    def run(self, failed: list[Test], passed: list[Test]) -> None:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            self._mute(stack)
            self._config.pluginmanager.register(self, "closecall-second-run")
            stack.callback(self._config.pluginmanager.unregister, self)
            stack.enter_context(self._listener.installed())
            stack.enter_context(self._watchdog.running())
            progress = stack.enter_context(Progress(self._config))
            for test, following in self._with_next(failed, stack):
                progress.show("judging", test.item.nodeid, len(failed))
                self._judge(test, following)
            deadline = time.monotonic() + self._settings.audit_seconds
            self._results.not_audited = len(passed)
            for test, following in self._with_next(audit.in_turns(passed), stack):
                if (left := deadline - time.monotonic()) <= 0:
                    break
                progress.show("auditing", test.item.nodeid, len(passed))
                self._audit(test, following, min(left, self._settings.seconds))

    def _with_next(self, tests: list[Test], stack: ExitStack) -> Iterator[tuple[Test, Any]]:
        """pytest keeps the fixtures that the next test shares, so an early end must free them."""
        if tests:
            stack.callback(self._tear_down, tests[0].item.session, None)
        return zip(tests, [*(test.item for test in tests[1:]), None], strict=False)

    def _tear_down(self, session: pytest.Session, following: pytest.Item | None) -> None:
        # The first run has reported any error that this can raise.
        with suppress(Exception, pytest.fail.Exception):
            session._setupstate.teardown_exact(following)  # noqa: SLF001

    def _judge(self, test: Test, following: pytest.Item | None) -> None:
        self._waiting, self._instead = list(test.failures), None
        if test.seconds < self._settings.seconds:
            self._run(test, following, self._settings.seconds)
            exceeded = self._watchdog.exceeded
        else:
            self._tear_down(test.item.session, following)
            exceeded = "time"
        for failure in self._waiting:
            finding = self._over(exceeded) if exceeded else verdicts.gone(self._instead)
            self._results.verdicts[failure.key] = verdicts.entry(test.item.nodeid, failure, finding)
        self._waiting = []

    def _audit(self, test: Test, following: pytest.Item | None, seconds: float) -> None:
        self._audited.clear()
        found: dict[object, Any] = {}

        def look_at(check: Check) -> None:
            line = *check.places[:2], check.about.get("dtype")
            if self._audited[line] < _AUDITS_PER_LINE and audit.is_of_floats(check):
                self._audited[line] += 1
                entry = audit.remark(test.item.nodeid, check, self._settings.precision)
                self._results.audited += 1
                if entry and (key := (line, entry.extras["finding"])) not in found:
                    found[key] = entry

        self._listener.on_pass = look_at
        self._run(test, following, seconds)
        self._results.audit += found.values()
        self._results.not_audited -= not self._watchdog.exceeded

    def _run(self, test: Test, following: pytest.Item | None, seconds: float) -> None:
        item = test.item
        if getattr(item, "cls", None) and vars(item).pop("_instance", None) is not None:
            vars(item)["_obj"] = None  # so that it gets a new `self`
        self._starts.begin(item, test.start)
        self._watchdog.start(seconds)
        with ExitStack() as stack:
            if torch := sys.modules.get("torch"):
                for owner in (torch, torch.random):  # it would draw a new one from the system
                    patch(stack, owner, "seed", lambda _: self._starts.seed_again)
            # So that a failed `==` is explained in the same words as before.
            next(stack.enter_context(closing(assertion.pytest_runtest_protocol(item))))
            stack.enter_context(self._listener.listening(item))
            with suppress(OverBudget):  # it may strike between two phases
                runtestprotocol(item, log=False, nextitem=following)
        self._tear_down(item.session, following)
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)  # they would keep the test's tensors
        if self._watchdog.has_grown:
            gc.collect()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, Any]:
        with self._watchdog.guarding():
            return (yield)

    pytest_runtest_call = pytest_runtest_setup

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Fixtures are still in place here, and the failed comparison is the last one heard."""
        with self._listener.paused():
            report = yield
            if call.excinfo and call.when != "teardown" and not self._watchdog.exceeded:
                self._failed_again(item, call.excinfo.value)
        return report

    def _failed_again(self, item: pytest.Item, error: BaseException) -> None:
        again = Failure.of("", error)
        first = next((each for each in self._waiting if each.is_at(again)), None)
        if first is None:
            self._instead = self._instead or describe(error)
            return
        self._waiting.remove(first)
        checks = verdicts.behind(self._listener, again)
        self._listener.forget()
        try:
            with self._watchdog.guarding():
                finding, check = verdicts.judge(checks, self._listener, first, again)
        except OverBudget:
            finding, check = self._over(self._watchdog.exceeded), next(iter(checks), None)
        if check:
            finding = verdicts.saved(finding, check, item.nodeid, self._settings, self._watchdog)
        self._results.verdicts[first.key] = verdicts.entry(item.nodeid, first, finding, check)
        if self._waiting:  # further subtests
            self._watchdog.start(self._settings.seconds, from_here=False)

    def _over(self, what: str | None) -> Finding:
        amount = self._watchdog.memory / 1e9 if what == "memory" else self._settings.seconds
        return verdicts.undecided("over_budget", what=what, amount=amount)

    def _mute(self, stack: ExitStack) -> None:
        silent = pytest.PytestPluginManager()  # it has the hooks, and nothing that answers them
        for name in _MUTED:
            for relay in (self._config.pluginmanager.hook, self._config.hook):
                patch(stack, relay, name, lambda _: getattr(silent.hook, name))  # noqa: B023
