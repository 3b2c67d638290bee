"""Where each test started from, so that its second run can start there too."""

import sys
from dataclasses import dataclass, field
from typing import Any

import pytest

from . import generators
from .generators import State


@dataclass
class Start:
    # Before each fixture that outlives a test, with the seed that it left.
    wider: dict[object, tuple[State | None, int | None]]
    fixtures: State | None = None  # before the first of the test's own fixtures
    call: State | None = None
    seed: int | None = None  # the last that torch was given, which may have been a fresh one


@dataclass(eq=False)  # pytest keeps its plugins in sets
class Starts:
    """Its hooks note the states in a first run, and put them back in a second."""

    current: Start = field(default_factory=lambda: Start({}))
    is_second_run: bool = False
    _seed: int | None = None
    _wider: dict[object, tuple[State | None, int | None]] = field(default_factory=dict)
    _in_fixtures: dict[object, Any] = field(default_factory=dict)
    _in_module: dict[object, Any] = field(default_factory=dict)
    _parent: object = None
    _has_begun: bool = False

    def begin(self, item: pytest.Item, earlier: Start | None = None) -> None:
        self.current, self.is_second_run = earlier or Start(self._wider), earlier is not None
        self._has_begun, self._seed = False, self.current.seed
        if item.parent is not self._parent:
            self._parent, module = item.parent, getattr(item, "module", None)
            self._in_module = dict(generators.generators_in(vars(module))) if module else {}

    def seed_again(self) -> int:
        """In place of `torch.seed`."""
        return int(sys.modules["torch"].manual_seed(self._seed or 0).initial_seed())

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Any:
        if fixturedef.scope == "function":
            # A direct parameter is a fixture too, and draws nothing.
            if not self._has_begun and fixturedef.func.__name__ != "get_direct_param_fixture_func":
                self._has_begun = True
                self.current.fixtures = self._pass(self.current.fixtures)
            return (yield)
        state, self._seed = self.current.wider.get(fixturedef, (None, None))
        state = self._pass(state)
        value = yield
        self._seed = self.current.seed
        if not self.is_second_run:  # a copy, since earlier tests keep theirs
            self._wider = self._wider | {fixturedef: (state, generators.last_seed())}
            self.current.wider = self._wider
        self._in_fixtures.update(generators.generators_in({fixturedef: value}))
        return value

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self.current.call = self._pass(self.current.call)

    def _pass(self, earlier: State | None) -> State | None:
        shared = self._in_module | self._in_fixtures
        if not self.is_second_run:
            return generators.read(shared)
        if earlier:
            generators.restore(earlier, shared, self._seed)
        return earlier
