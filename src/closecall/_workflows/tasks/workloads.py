"""A definition as a task: which of its workloads run, and how its two sides are called."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._core.errors import InputError, describe
from ..._core.finding import Note
from ..._program.capture.isolation import Call, seed_generators
from .definitions import Axes, Definition, Workload
from .domain import Domain
from .inputs import arguments_for, dtype_of
from .scripts import Script
from .sizes import fitted
from .solutions import Solution, load_solution
from .task import Kernel, Setting, Task, TaskInput

# Budget: with so many in a row on which the reference fails, the fault is not a workload's.
_MAX_FAILURES = 8
# Budget: a reference that fails at any size must not be tried at those meant for a GPU.
_MAX_EXCESS = 32
# Budget: under a tile, between two, and just over the largest usual one.
_ODD_SIZES = (3, 37, 130)


def read_definition(path: Path, workloads: Path | None, setting: Setting) -> Task:
    definition = Definition.read(path)
    try:
        context = Script(
            definition.reference, f"{path.resolve()}:reference", "closecall_task"
        ).run()
    except (Exception, SystemExit) as error:
        raise InputError(f"the reference in {path} cannot be run: {describe(error)}") from error
    if not callable(context.get("run")):
        raise InputError(f"the reference in {path} does not define run")
    examples = _Workloads(definition, context, setting)
    given = definition.workloads(workloads) if workloads else [definition.made_up_workload()]
    pairs = [(each, examples.fitted(each)) for each in given]
    # At a size of 1 a search cannot tell a tied size from one that broadcasts.
    pairs.sort(key=lambda pair: (examples.rank(pair[1][-1]), len(pair[1])))
    errors: list[InputError] = []
    for pair in pairs:
        try:
            example = examples.smallest(*pair)
        except InputError as error:
            errors.append(error)
            if len(errors) >= _MAX_FAILURES:
                break
        else:
            load = partial(load_solution, definition=definition, scratch=setting.scratch)
            others = [partial(examples.smallest, *each) for each in pairs if each is not pair]
            odd = examples.odd_sizes(pair[0], example) if "shapes" in setting.vary else []
            made_up = [partial(examples.smallest, pair[0], [each]) for each in odd]
            return Task(example, load, others, made_up, partial(_needs_zeros, example))
    raise errors[0]


@dataclass(frozen=True)
class _Workloads:
    definition: Definition
    context: Mapping[str, Any]
    setting: Setting

    def rank(self, axes: Axes) -> tuple[bool, bool, int]:
        elements = self.definition.elements(axes)
        return elements > self.setting.elements, 1 in axes.values(), elements

    def fitted(self, workload: Workload) -> list[Axes]:
        """Ever smaller."""

        def cost(sizes: Axes) -> int | None:
            axes = self.definition.completed(workload.axes | sizes)
            return None if axes is None else self.definition.elements(axes)

        _, *steps = fitted(_free(workload), cost, self.setting.elements)
        return [
            workload.axes,
            *filter(None, (self.definition.completed(workload.axes | each) for each in steps)),
        ]

    def odd_sizes(self, workload: Workload, example: TaskInput) -> list[Axes]:
        """Those that a search cannot reach: it changes one size at a time, and no integers."""
        definition = self.definition
        has_integers = any(each.dtype in ("int32", "int64") for each in definition.inputs.values())
        if not (has_integers or definition.expressions or definition.constraints):
            return []
        base = workload.axes | {name: now for name, _, now in example.smaller}
        limit = max(self.setting.elements, definition.elements(base))
        found: list[Axes] = []
        for size, name in product(_ODD_SIZES, _free(workload)):
            axes = definition.completed(base | {name: size})
            if axes and axes not in (base, *found) and definition.elements(axes) <= limit:
                found.append(axes)
        return found

    def smallest(self, workload: Workload, steps: list[Axes]) -> TaskInput:
        """On which the reference runs. It may need a multiple of a block, and not say so."""
        try:
            example = self._example(workload, steps[-1])
            example.reference.run(f"the reference in {self.definition.path}")
        except InputError:
            limit = _MAX_EXCESS * self.setting.elements
            if len(steps) == 1 or self.definition.elements(steps[-2]) > limit:
                raise
            return self.smallest(workload, steps[:-1])
        return example

    def _example(self, workload: Workload, sizes: Axes) -> TaskInput:
        definition, setting = self.definition, self.setting
        seed_generators(setting.seed)
        made = arguments_for(
            definition, workload._replace(axes=sizes), self.context, setting.device
        )
        given = dict(zip(definition.inputs, setting.place(made), strict=True))
        domain = Domain.of(definition, definition.resolved(sizes), given, workload)
        run, in_order = self.context["run"], self._in_order
        reference = domain.of_varied(lambda *args: in_order(run(*args)))
        before = workload.axes
        return TaskInput(
            Call(reference, tuple(domain.varied.values()), {}, setting.seed),
            domain.allows,
            lambda solution: domain.of_varied(self._returning(solution, sizes)),
            [(name, before[name], now) for name, now in sizes.items() if now != before[name]],
            workload.name,
        )

    def _in_order(self, result: Any) -> Any:
        """Both harnesses also take outputs by name, and Python's numbers."""
        outputs = self.definition.outputs
        if isinstance(result, Mapping) and result.keys() >= outputs.keys():
            result = [result[name] for name in outputs]
        values = list(result) if isinstance(result, list | tuple) else [result]
        for index, operand in enumerate(list(outputs.values())[: len(values)]):
            if isinstance(values[index], int | float):
                values[index] = torch.tensor(
                    values[index], dtype=dtype_of(operand, self.definition)
                )
        return values[0] if len(values) == 1 else tuple(values)

    def _returning(self, solution: Kernel, sizes: Axes) -> Kernel:
        assert isinstance(solution, Solution)
        definition = self.definition
        is_dirty = "calls" in self.setting.vary and not solution.gets_zeros

        def kernel(*args: Any) -> Any:
            if not solution.takes_outputs:
                return self._in_order(solution(*args))
            axes = definition.axes_of(args, sizes)
            outputs = [
                self._output(definition.shape(each, axes), dtype_of(each, definition), is_dirty)
                for each in definition.outputs.values()
            ]
            solution(*args, *outputs)
            return self._in_order(outputs)

        return kernel

    def _output(self, shape: tuple[int, ...], dtype: torch.dtype, is_dirty: bool) -> Tensor:
        """With every bit set, a float is NaN."""
        device = self.setting.device
        if dtype == torch.bool:
            return torch.full(shape, is_dirty, device=device)
        count = math.prod(shape) * dtype.itemsize
        raw = torch.full([count], 0xFF * is_dirty, dtype=torch.uint8, device=device)
        return raw.view(dtype).view(shape)


def _free(workload: Workload) -> Axes:
    """Sizes stay where a saved array or an integer may speak of them."""
    if workload.of_type("safetensors"):
        return {}
    scalars = (workload.inputs[name]["value"] for name in workload.of_type("scalar"))
    integers = {each for each in scalars if type(each) is int}
    return {name: size for name, size in workload.axes.items() if size not in integers}


def _needs_zeros(example: TaskInput, solution: Kernel) -> Note | None:
    if not (isinstance(solution, Solution) and solution.takes_outputs):
        return None
    kernels = map(example.adapt, (solution, replace(solution, gets_zeros=True)))
    dirty, zeroed = (replace(example.reference, function=each).run("it")[0] for each in kernels)
    pairs = zip(dirty.values(), zeroed.values(), strict=True)
    is_stale = any((a.isnan() & ~b.isnan()).any() for a, b in pairs)
    return Note("needs_zeroed_outputs", {}) if is_stale else None
