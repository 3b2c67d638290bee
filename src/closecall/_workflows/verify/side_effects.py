"""What a kernel does to memory, beside the values of its results."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ..._core.finding import Finding, Where
from ..._core.tree import label
from ..._program.capture.isolation import Launch, is_plain, written_path
from ..._program.capture.memory import Layout, storage_bytes
from ..._program.capture.trace import Trace
from ..kernel_results import KernelResults, shares_storage


def wrong_writes(
    launch: Launch, results: KernelResults, trace: Trace, unread: set[str]
) -> Iterator[Finding]:
    for name in (*results.stray(trace), *(results.handed_back - unread - {*trace.writes})):
        yield overwrite(name)
    for name, tensor in launch.arguments.items():
        is_alone = sum(shares_storage(each, tensor) for each in launch.arguments.values()) == 1
        if is_alone and _is_changed_around(tensor, launch.originals[name]):
            yield _bug("out-of-bounds", "writes_outside", name)


def overwrite(name: str) -> Finding:
    return _bug("overwrite", "overwrites_argument", name)


def _bug(cause: str, message_id: str, name: str) -> Finding:
    place = Where(output=label(written_path(name)))
    return Finding("bug", cause, message_id, {"name": name}, True, place)


def _is_changed_around(tensor: Tensor, original: Tensor) -> bool:
    """In the elements of its storage that are not its own."""
    now, before = (storage_bytes(each.untyped_storage()) for each in (tensor, original))
    if now.shape != before.shape or now.equal(before):
        return False
    differs = (now != before).reshape(-1, tensor.itemsize).any(1)
    layout = Layout.of(tensor)
    differs.as_strided(layout.shape, layout.stride, layout.offset).fill_(False)
    return bool(differs.any())


def wrong_alias(kernel: Launch, reference: Launch, unread: set[str]) -> Finding | None:
    """A caller who writes to one would change the other, which the reference does not allow."""
    if len(kernel.live) != len(reference.live):
        return None
    for first, second in _aliased(kernel) - _aliased(reference):
        if second not in unread and second not in kernel.changed:
            paths = list(reference.live)
            facts = {"argument": second} if isinstance(second, str) else {}
            facts |= {} if facts else {"other": label(paths[int(second)])}  # type: ignore[dict-item]
            return Finding(
                "bug", "alias", "aliased", facts, True, Where(output=label(paths[first]))
            )
    return None


def _aliased(launch: Launch) -> set[tuple[int, int | str]]:
    """Each result by its position, with the later result or the argument that it overlaps."""
    results = dict(enumerate(launch.live.values()))
    pairs: list[tuple[int, Any]] = [*combinations(results, 2)]
    pairs += [(position, name) for position in results for name in launch.arguments]
    tensors: dict[Any, Any] = {**results, **launch.arguments}
    return {(first, second) for first, second in pairs if _overlap(tensors[first], tensors[second])}


def _overlap(first: Any, second: Any) -> bool:
    """Results may well be cut from one buffer, if no element is in both."""
    if not all(isinstance(each, Tensor) and is_plain(each) for each in (first, second)):
        return False
    if not (first.numel() and second.numel() and shares_storage(first, second)):
        return False
    marks = torch.zeros(second.untyped_storage().nbytes(), dtype=torch.bool)

    def bytes_of(x: Tensor) -> Tensor:
        strides = [*(step * x.itemsize for step in x.stride()), 1]
        start = x.data_ptr() - second.untyped_storage().data_ptr()
        return marks.as_strided((*x.shape, x.itemsize), strides, start)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())
