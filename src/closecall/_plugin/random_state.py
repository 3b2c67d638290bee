"""The state that each test starts from, so that its second run can start there too."""

import ctypes
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pytest

# Generators that outlive a test, in a module's globals or a fixture, by a name that stays.
Shared = Mapping[object, Any]

_MT19937_BYTES = 4 * (624 + 1)  # its words, and its place among them


# The state that a test starts from: random generators, and PyTorch's main switches.
#
# It is read before every test, so it must be quick; and it imports nothing that the tests have not.


class State(NamedTuple):
    python: Any
    numpy: Any
    torch: Any
    devices: Any
    switches: Any
    shared: dict[object, Any]


def read(shared: Shared) -> State:
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    device = torch and _device_module(torch)
    return State(
        _python_state(),
        numpy and _numpy_reader(numpy, numpy.get_bit_generator())(),
        torch and torch.default_generator.get_state(),
        device and [device.get_rng_state(index) for index in range(device.device_count())],
        torch and (torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()),
        {name: _get(generator) for name, generator in shared.items()},
    )


def restore(state: State, shared: Shared, seed: int | None) -> None:
    """`seed` stands in for a generator that had not been started when the state was read."""
    random.setstate(state.python)
    if state.numpy:
        sys.modules["numpy.random"].set_state(state.numpy)
    for name in state.shared.keys() & shared.keys():
        _set(shared[name], state.shared[name])
    if (torch := sys.modules.get("torch")) is None:
        return
    if seed is not None:
        torch.manual_seed(seed)
    if state.torch is not None:
        torch.default_generator.set_state(state.torch)
        setters = torch.set_default_dtype, torch.set_num_threads, torch.set_grad_enabled
        for setter, value in zip(setters, state.switches, strict=True):
            setter(value)
    for index, each in enumerate(state.devices or ()):
        _device_module(torch).set_rng_state(each, index)


def last_seed() -> int | None:
    torch = sys.modules.get("torch")
    return int(torch.initial_seed()) if torch else None


def generators_in(names: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    kinds: list[type] = [random.Random]
    if numpy := sys.modules.get("numpy.random"):
        kinds += numpy.Generator, numpy.RandomState
    if torch := sys.modules.get("torch"):
        kinds.append(torch.Generator)
    return ((name, item) for name, item in names.items() if type(item) in kinds)


class _Twister:
    """Copying a Mersenne Twister out takes 10 to 40 microseconds, and most tests use neither
    Python's nor NumPy's. So each is asked for its state only if its bytes have changed.
    """

    def __init__(self, address: int, get_state: Callable[[], Any]) -> None:
        self._memory: Any = (ctypes.c_char * _MT19937_BYTES).from_address(address)
        self._get_state, self._seen, self._state = get_state, bytearray(), None

    def __call__(self) -> Any:
        if self._seen != self._memory:
            self._seen, self._state = bytearray(self._memory), self._get_state()
        return self._state


# Its bytes follow the object's header, in the one instance behind the functions of `random`.
_python_state = (
    _Twister(id(random._inst) + object.__basicsize__, random.getstate)  # noqa: SLF001
    if sys.implementation.name == "cpython"
    else random.getstate
)


@lru_cache(maxsize=1)  # which also keeps the source, and so its memory, alive
def _numpy_reader(numpy: Any, source: Any) -> Callable[[], Any]:
    get_state = partial(numpy.get_state, legacy=False)
    is_twister = type(source) is numpy.MT19937
    return _Twister(source.ctypes.state_address, get_state) if is_twister else get_state


def _device_module(torch: Any) -> Any:
    """The accelerator's module, if it is in use. It is not woken up for this."""
    module = _accelerator_module(torch)
    return module if module and module.is_initialized() else None


@lru_cache(maxsize=1)
def _accelerator_module(torch: Any) -> Any:
    with suppress(AttributeError, RuntimeError):
        device = torch.accelerator.current_accelerator()
        module = device and torch.get_device_module(device)
        return module if hasattr(module, "is_initialized") else None
    return None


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
            self._in_module = dict(generators_in(vars(module))) if module else {}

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
            self._wider = self._wider | {fixturedef: (state, last_seed())}
            self.current.wider = self._wider
        self._in_fixtures.update(generators_in({fixturedef: value}))
        return value

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self.current.call = self._pass(self.current.call)

    def _pass(self, earlier: State | None) -> State | None:
        shared = self._in_module | self._in_fixtures
        if not self.is_second_run:
            return read(shared)
        if earlier:
            restore(earlier, shared, self._seed)
        return earlier
