"""The random state that each test starts from, so that its second run can start there too.

It is read before every test, so it must be quick; and it imports nothing that the tests have not.
"""

import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import pytest

from .._core.importing import accelerator_in_use, accelerator_module

# How to read and set the global generator of each library, given its module.
_LIBRARIES: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    "random": (lambda m: m.getstate(), lambda m, state: m.setstate(state)),
    "numpy.random": (lambda m: m.get_state(legacy=False), lambda m, state: m.set_state(state)),
    "torch": (lambda m: m.get_rng_state(), lambda m, state: m.set_rng_state(state)),
}

Fixture = tuple[str, str]  # where it is defined, and its name
# Generators that outlive a test, by their name in a module's globals, or by their fixture.
Shared = dict[str | Fixture, Any]


class _Snapshot(NamedTuple):
    libraries: dict[str, Any]
    shared: Shared
    devices: list[Any]
    switches: tuple[Any, ...]  # PyTorch's main ones


@dataclass
class StartState:
    # Before each fixture that outlives a test, with the seed that it left.
    wider: dict[Fixture, tuple[_Snapshot | None, int | None]]
    fixtures: _Snapshot | None = None  # before the first of the test's own fixtures
    call: _Snapshot | None = None
    seed: int | None = None  # the last that torch was given, which may have been a fresh one


@dataclass(eq=False)  # pytest keeps its plugins in sets
class StartStates:
    """Its hooks save the states in a first run, and put them back in a second."""

    at_import: dict[str, bytes]
    current: StartState = field(default_factory=lambda: StartState({}))
    _is_second_run: bool = False
    _seed: int | None = None
    _wider: dict[Fixture, tuple[_Snapshot | None, int | None]] = field(default_factory=dict)
    _in_fixtures: Shared = field(default_factory=dict)
    _in_module: Shared = field(default_factory=dict)
    _parent: object = None
    _has_begun: bool = False
    _python: object = None

    def begin(self, item: pytest.Item, earlier: StartState | None = None) -> None:
        self.current, self._is_second_run = earlier or StartState(self._wider), earlier is not None
        self._has_begun, self._seed = False, self.current.seed
        if item.parent is not self._parent:
            self._parent, module = item.parent, getattr(item, "module", None)
            self._in_module = dict(_generators_in(vars(module))) if module else {}

    def seed_again(self) -> int:
        """In place of `torch.seed`."""
        return int(sys.modules["torch"].manual_seed(self._seed or 0).initial_seed())

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Any:
        if fixturedef.scope == "function":
            # A direct parameter is a fixture too, and draws nothing.
            if not self._has_begun and fixturedef.func.__name__ != "get_direct_param_fixture_func":
                self._has_begun = True
                self.current.fixtures = self._save_or_restore(self.current.fixtures)
            return (yield)
        fixture = fixturedef.baseid, fixturedef.argname
        state, self._seed = self.current.wider.get(fixture, (None, None))
        state = self._save_or_restore(state)
        value = yield
        self._seed = self.current.seed
        if not self._is_second_run:  # a copy, since earlier tests keep theirs
            self._wider = self._wider | {fixture: (state, last_seed())}
            self.current.wider = self._wider
        self._in_fixtures.update(_generators_in({fixture: value}))
        return value

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self.current.call = self._save_or_restore(self.current.call)

    def _save_or_restore(self, earlier: _Snapshot | None) -> _Snapshot | None:
        shared = self._in_module | self._in_fixtures
        if not self._is_second_run:
            return self._save(shared)
        if earlier:
            self._restore(earlier, shared)
        return earlier

    def _save(self, shared: Shared) -> _Snapshot:
        loaded = _LIBRARIES.keys() & sys.modules.keys()
        libraries = {name: _LIBRARIES[name][0](sys.modules[name]) for name in loaded}
        if libraries["random"] == self._python:  # it takes 24 kB, and an audit keeps every test's
            libraries["random"] = self._python
        self._python = libraries["random"]
        states = {name: _get(generator) for name, generator in shared.items()}
        if (torch := sys.modules.get("torch")) is None:
            return _Snapshot(libraries, states, [], ())
        device = accelerator_in_use(torch)
        count = device.device_count() if hasattr(device, "get_rng_state") else 0
        devices = [device.get_rng_state(index) for index in range(count)]
        switches = torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()
        return _Snapshot(libraries, states, devices, switches)

    def _restore(self, state: _Snapshot, shared: Shared) -> None:
        if torch := sys.modules.get("torch"):
            if self._seed is not None:  # for a device that had not been started
                torch.manual_seed(self._seed)
            setters = torch.set_default_dtype, torch.set_num_threads, torch.set_grad_enabled
            for setter, value in zip(setters, state.switches, strict=False):
                setter(value)
            for index, each in enumerate(state.devices):
                accelerator_module(torch).set_rng_state(each, index)
        for name in self.at_import.keys() & sys.modules.keys():
            # If the state has none, it was this test that imported the library.
            saved = state.libraries.get(name)
            saved = pickle.loads(self.at_import[name]) if saved is None else saved
            _LIBRARIES[name][1](sys.modules[name], saved)
        for key in state.shared.keys() & shared.keys():
            _set(shared[key], state.shared[key])


def save_at_import(states: dict[str, bytes]) -> Callable[[], None]:
    """For data that a module draws as it is imported. Call the result to stop."""

    def save(name: str, module: ModuleType) -> None:
        states[name] = pickle.dumps(_LIBRARIES[name][0](module))

    return _ImportHook(set(_LIBRARIES), save).remove


def restore_at_import(states: dict[str, bytes]) -> None:
    def restore(name: str, module: ModuleType) -> None:
        _LIBRARIES[name][1](module, pickle.loads(states[name]))

    _ImportHook(set(states), restore)


class _ImportHook:
    """Calls back for each of these modules as soon as it has been imported.

    One line imports a library and the next draws from it, with no hook of pytest's in between.
    """

    def __init__(self, names: set[str], callback: Callable[[str, ModuleType], None]) -> None:
        self._waiting, self._callback = names - sys.modules.keys(), callback
        for name in names - self._waiting:
            callback(name, sys.modules[name])
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        with suppress(ValueError):  # a test may have replaced the list
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        self._waiting.remove(name)  # so that the other finders answer
        try:
            spec = find_spec(name)
        finally:
            self._waiting.add(name)  # this may only be a look, with no import after it
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and name in self._waiting:  # a loader may serve many
                    self._waiting.remove(name)
                    self._callback(name, module)

            vars(spec.loader)["exec_module"] = execute_and_call_back
        return spec


def last_seed() -> int | None:
    torch = sys.modules.get("torch")
    return int(torch.initial_seed()) if torch else None


def _generators_in(names: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    kinds: list[type] = [random.Random]
    if numpy := sys.modules.get("numpy.random"):
        kinds += numpy.Generator, numpy.RandomState
    if torch := sys.modules.get("torch"):
        kinds.append(torch.Generator)
    return ((name, item) for name, item in names.items() if type(item) in kinds)


def _get(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
