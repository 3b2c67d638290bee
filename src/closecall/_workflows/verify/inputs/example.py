"""The one input that the user gave, and the inputs that recipes make of it."""

import re
import warnings
import zlib
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...._analysis.error_model.rules import is_primitive
from ...._core.errors import InputError
from ...._core.formats import format_of
from ...._core.tree import flatten, replaced
from ...._program.capture.isolation import Call, Launch, is_plain
from ...._program.capture.trace import Trace
from ...._program.ir import Program
from ...._program.lower import lower
from ...._program.settings import replaying
from ...._program.tensors import finite, is_float, same_bits
from .floats import Floats, Values, float_values
from .integers import integer_values
from .layouts import EXPANDED, arranged, layouts_for
from .recipe import REDRAWN, Recipe, Shape
from .uses import Uses, is_maskable, uses_of
from .weights import Weights, held_tensors

DOUBLED, HALVED = "doubled", "halved"
Measure = Callable[[Tensor], int]
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# Calibrated: a smaller integer is more often a dimension's number, a stride or a padding.
_MIN_SIZE = 4


class Inputs(NamedTuple):
    call: Call  # of the reference
    weights: dict[str, Tensor]  # those that are not the example's


class Example:
    def __init__(self, kernel: Any, call: Call, trace: Trace) -> None:
        self.call, self.trace = call, trace
        decided = [value for value, _ in trace.decisions]
        with replaying():
            self.program = program = lower(
                Program([*trace.program.outputs, *decided]), is_primitive
            )
        leaves = {call.names[path]: x for path, x in flatten((call.args, call.kwargs)).items()}
        # One tensor that is given twice stays one if it is written, as in an update in place.
        written, firsts = {id(leaves[name]) for name in trace.writes}, dict[object, str]()
        self._first = {
            name: firsts.setdefault(id(x) if id(x) in written else name, name)
            for name, x in leaves.items()
            if _is_usable(x)
        }
        self.unvaried = [
            n for n, x in leaves.items() if hasattr(x, "shape") and n not in self._first
        ]
        self.tensors: dict[str, Tensor] = {name: leaves[name] for name in firsts.values()}
        self.weights = Weights(kernel, call.function, set(leaves))
        given = dict(zip(call.named_tensors(call.args, call.kwargs), trace.inputs, strict=True))
        self.unread = trace.unread & self.tensors.keys()
        # For each result, the arguments that it depends on.
        self.sources = [
            {name for name in self.tensors if given[name] in leaves}
            for leaves in (set(Program([output]).leaves) for output in trace.program.outputs)
        ]
        given_values = set(given.values())
        others = (leaf for leaf in trace.program.leaves if leaf not in given_values)
        self._fixed_sizes = {size for leaf in others for size in leaf.shape}
        uses = {name: uses_of(given[name], program) for name in self.tensors}
        for name in (name for name, value in given.items() if value in decided and name in uses):
            uses[name].is_number = False
        self.maskable = [name for name in self.tensors if is_maskable(given[name], program)]
        with replaying():
            held = {name: pair[0] for name, pair in self.weights.twins.items()}
            self.values = {
                name: self._values(x.detach().cpu(), name, uses.get(name, Uses()))
                for name, x in {**self.tensors, **held}.items()
            }
        integers = {n: x for n, x in leaves.items() if type(x) is int}
        self._counts = {n: found for n, x in integers.items() if (found := self._counted(n, x))}
        numbers = ((n, x) for n, x in leaves.items() if isinstance(x, float | int))
        self.numbers = {
            n: x for n, x in numbers if n not in self._counts and self._is_setting(n, x)
        }
        self.frozen: set[str] = set()  # the reference takes no other values in these
        # An out= buffer has the shape of what goes into it.
        shapes = [each.shape for each in trace.outputs]
        self.buffers = {n: shapes.index(s) for n in self.unread if (s := leaves[n].shape) in shapes}

    def _values(self, x: Tensor, name: str, uses: Uses) -> Values:
        if is_float(x):
            return float_values(x, name)
        return integer_values(x, name, uses, {n for y in self.tensors.values() for n in y.shape})

    def _counted(self, name: str, number: int) -> list[tuple[str, Measure]]:
        """An integer that equals a size, a stride or a longest length may be just that."""
        is_stride = "stride" in name.lower()
        found: list[tuple[str, Measure]] = []
        for owner, x in self.tensors.items():
            measures: list[Measure] = [
                (lambda y, dim=dim: y.stride(dim) if is_stride else y.shape[dim])  # type: ignore[misc]
                for dim in range(x.ndim)
            ]
            if not is_stride:
                measures += [Tensor.numel] if is_float(x) else _LONGEST[: 1 + (x.ndim == 1)]
            found += [(owner, each) for each in measures if each(x) == number]
        if not found or any(word in name.lower() for word in ("block", "tile")):
            return []
        return found if number >= _MIN_SIZE or self._ignores(name, number + 1) else []

    def _is_setting(self, name: str, number: float) -> bool:
        """Such as a scale, a flag, a step or a window, on which the reference's result depends."""
        is_dim = type(number) is int and (number < 0 or re.search("(^|_)(dim|axis)", name))
        return not is_dim and not self._ignores(name, _other_number(number, REDRAWN))

    def _ignores(self, name: str, other: Any) -> bool:
        launch = self.launch(self._with({name: other}))
        return launch is not None and all(map(same_bits, self.results(launch), self.trace.outputs))

    def updated(self, function: Any) -> list[Tensor]:
        """The tensors of its own that a function writes to, such as running statistics."""
        held = list(held_tensors(function).values())
        before = [each.detach().clone() for each in held]
        with self.call.launching("it", function) as launch:
            launch()
            return [x for x, old in zip(held, before, strict=True) if not same_bits(x, old)]

    def results(self, launch: Launch) -> list[Tensor]:
        return [*launch.returned.values(), *(launch.arguments[name] for name in self.trace.writes)]

    @cached_property
    def is_repeatable(self) -> bool:
        """False if the reference is meant to keep state, as a model with a cache is."""
        with self.call.launching("the reference") as launch:
            first, second = (self.results(launch()) for _ in range(2))
        return all(map(same_bits, first, second))

    @cached_property
    def _is_tried_on_cpu(self) -> bool:
        """On a GPU an index out of range is an error that no later call recovers from."""
        is_on_device = any(device.type != "cpu" for device in self.call.devices)
        has_indices = not all(leaf.is_float for leaf in self.trace.program.leaves)
        return is_on_device and has_indices and self.launch(self.call.on_cpu()) is not None

    @property
    def free(self) -> list[str]:
        """The arguments whose shapes can be chosen."""
        return [name for name in self.tensors if name not in self.buffers]

    @cached_property
    def ranged(self) -> dict[str, Floats]:
        """The floats that keep one sign while another argument has both, so perhaps by design."""
        floats = {
            name: each
            for name, each in self.values.items()
            if name in self.tensors and isinstance(each, Floats) and not each.is_constant
        }
        one_signed = {name: each for name, each in floats.items() if each.has_one_sign}
        return one_signed if len(one_signed) < len(floats) else {}

    @property
    def kept(self) -> dict[str, str]:
        """What every input has in common with the example."""
        found = {name: each.kept for name, each in self.values.items() if each.kept}
        return found | dict.fromkeys([*sorted(self.frozen), *self.unvaried], "as in the example")

    def layouts(self, name: str) -> list[str]:
        is_written = name in self.trace.writes or name in self.unread
        may_repeat = is_float(self.tensors[name]) and not getattr(self.values[name], "structure", 0)
        found = layouts_for(self.tensors[name])
        return [each for each in found if each != EXPANDED or (may_repeat and not is_written)]

    def shape(self, recipe: Recipe, name: str) -> Shape:
        return recipe.shapes.get(name, tuple(self.tensors[name].shape))

    def build(self, recipe: Recipe) -> Inputs | None:
        """None if no valid input has that recipe."""
        with replaying(), torch.random.fork_rng([]):
            inputs = self._build(recipe)
        if inputs and self._is_tried_on_cpu and not self.launch(inputs.call.on_cpu()):
            return None
        if inputs is None or not (self.buffers and recipe.shapes):
            return inputs
        if (launch := self.launch(inputs.call)) is None:
            return None
        results = self.results(launch)
        shapes = {name: tuple(results[at].shape) for name, at in self.buffers.items()}
        with replaying(), torch.random.fork_rng([]):
            return self._build(replace(recipe, shapes={**recipe.shapes, **shapes}))

    def _build(self, recipe: Recipe) -> Inputs | None:
        sizes: dict[int, list[int]] = {}
        for name in self.free:
            for before, now in zip(self.tensors[name].shape, self.shape(recipe, name), strict=True):
                sizes.setdefault(before, []).append(now)
        for size in self._fixed_sizes:
            sizes.setdefault(size, []).append(size)
        is_resized = any(set(now) != {before} for before, now in sizes.items())

        def drawn(name: str, shape: Shape) -> Tensor | None:
            torch.default_generator.manual_seed(zlib.crc32(f"{recipe.seed} {name}".encode()))
            return self.values[name].draw(shape, recipe.values.get(name), sizes)

        built: dict[str, Any] = {}
        for name, x in self.tensors.items():
            shape = self.shape(recipe, name)
            may_be_bound = is_resized and not is_float(x) and name not in self.frozen
            is_new = shape != x.shape or name in recipe.values or may_be_bound
            if is_new or name in recipe.layouts:
                if (values := drawn(name, shape) if is_new else x.detach().cpu()) is None:
                    return None
                if is_float(x) and _overflows(values, x.dtype):
                    return None
                built[name] = arranged(values, x, recipe.layouts.get(name))
        for name, found in self._counts.items():
            number, *others = {each(built.get(of, self.tensors[of])) for of, each in found}
            if others:
                return None
            built[name] = number
        built |= {
            n: _other_number(x, recipe.values[n])
            for n, x in self.numbers.items()
            if n in recipe.values
        }
        pairs = self.weights.twins
        weights = {n: drawn(n, tuple(pairs[n][0].shape)) for n in recipe.values if n in pairs}
        return Inputs(self._with(built), {n: x for n, x in weights.items() if x is not None})

    def _with(self, changes: dict[str, Any]) -> Call:
        firsts = {path: self._first.get(name, name) for path, name in self.call.names.items()}
        at = {path: changes[name] for path, name in firsts.items() if name in changes}
        args, kwargs = replaced((self.call.args, self.call.kwargs), at)
        return replace(self.call, args=args, kwargs=kwargs)

    def launch(self, call: Call, is_strict: bool = False) -> Launch | None:
        """A plain run of the reference. None if it refuses, or would resize an out= argument."""
        # The fused attention kernels trust that keys and values are equally long.
        attention = sdpa_kernel(SDPBackend.MATH) if is_strict else nullcontext()
        with suppress(InputError), attention, warnings.catch_warnings():
            warnings.filterwarnings("error", "An output with one or more elements was resized")
            with call.launching("the reference") as run:
                return run()
        return None

    def redrawn(self, recipe: Recipe) -> Recipe:
        """With other values in every tensor among the arguments."""
        return recipe.with_values({n: REDRAWN for n in self.tensors if n not in self.frozen})


_LONGEST: list[Measure] = [
    lambda x: int(x.max()) if x.numel() else 0,
    lambda x: int(x.long().diff().max()) if len(x) > 1 else 0,
]


def _is_usable(x: Any) -> bool:
    if not (isinstance(x, Tensor) and is_plain(x) and x.numel()) or x.is_meta:
        return False
    format = format_of(x.dtype)
    return x.dtype in _INTEGERS or bool(format and format.fraction_bits > 1)


def _overflows(values: Tensor, dtype: torch.dtype) -> bool:
    sizes = values.abs() if values.is_complex() else values.double().abs()
    return bool((finite(sizes) > torch.finfo(dtype).max).any())


def _other_number(number: float, mode: str) -> float:
    """A rate stays within 0 and 1."""
    if isinstance(number, bool):
        return not number
    if isinstance(number, int):
        return (
            number + 1 if mode == REDRAWN else number * 2 if mode == DOUBLED else number // 2 or 1
        )
    return number * 0.7 or 0.1
