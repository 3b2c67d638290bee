"""An argument that the reference writes is a result, whether or not the test has compared it."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ..._core.finding import Finding
from ..._program.execute import evaluate_as_recorded
from ..._program.ir import Program, Value, ends_of, values_of
from .comparison import NAMES, Buffer, Comparison


def beside_written_arguments(
    finding: Finding, comparison: Comparison, judge: Callable[[Comparison], Finding]
) -> Finding:
    """`finding` is on the two arrays that the test compared."""
    if not comparison.history.buffers or "sides" not in finding.facts:
        return finding
    # The reference is the side that can be followed; of two such, the one called expected.
    is_swapped = finding.facts["sides"]["expected"]["opaque"]
    kernel, reference = (each.value for each in comparison.operands[:: -1 if is_swapped else 1])
    if reference is None:
        return finding
    shared = values_of(Program([kernel])) if kernel else set()
    own = (node for node in Program([reference]).nodes if shared.isdisjoint(node.results))
    lines = {(node.source.file, node.source.line) for node in own}
    for written in comparison.history.buffers:
        if written.lines.isdisjoint(lines) or _is_same(written.before, written.after.data):
            continue
        if written.after.value in set(ends_of(reference)):
            finding = _if_unwritten(finding, written, comparison, NAMES[is_swapped])
        elif finding.passes and (fault := _fault_in(written, comparison, judge)):
            return replace(fault, firm=False).with_note("not_compared", name=written.name)
    return finding


def _if_unwritten(finding: Finding, written: Buffer, comparison: Comparison, side: str) -> Finding:
    """The test compares this very buffer, and the kernel may have left its own as it came."""
    data = comparison.operands[NAMES.index(side)].data
    if finding.kind != "bug" or not _is_same(written.before, data):
        return finding
    facts = {"name": written.name, "side": side}
    return finding.overruled_by(Finding("bug", "unwritten", "buffer_unwritten", facts, firm=True))


def _fault_in(
    written: Buffer, comparison: Comparison, judge: Callable[[Comparison], Finding]
) -> Finding | None:
    """None if the kernel gives these values too, anywhere, or was not seen to get such a buffer."""
    assert written.after.value is not None
    before = _data(written.before)
    others = [
        each
        for each in comparison.history.buffers
        if each is not written
        and each.after.value is not None
        and each.after.data.shape == written.after.data.shape
        and written.after.value not in values_of(Program([each.after.value]))
    ]
    twins = [each for each in others if _is_same(each.before, before)]
    changed = [each for each in others if not _is_same(written.before, each.after.data)]
    if not twins:
        return None
    history = replace(comparison.history, buffers=())
    faults = {}
    for each in changed:
        faults[each] = judge(Comparison((each.after, written.after), history=history))
        if not faults[each].is_fault:
            return None
    if fault := next((faults[each] for each in twins if each in faults), None):
        return fault.at(output=written.name)
    facts = {"name": written.name, "side": NAMES[0]}
    return Finding("bug", "unwritten", "buffer_unwritten", facts).at(output=written.name)


def _data(value: Value) -> torch.Tensor:
    return evaluate_as_recorded(Program([value]))[0]


def _is_same(value: Value, data: object) -> bool:
    first = _data(value).cpu()
    second = torch.as_tensor(data).cpu()
    return first.numel() == second.numel() and first.flatten().equal(
        second.flatten().to(first.dtype)
    )
