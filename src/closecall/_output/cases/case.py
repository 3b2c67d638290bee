"""A case as plain data. docs/saved-cases.md says how it lies in its folder."""

import keyword
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..._arrays.convert import Array
from ..._core.tree import Path
from ..._verdict import Verdict

FORMAT, FORMAT_VERSION = "closecall-case", 1
MANIFEST, SCRIPT = "case.json", "repro.py"
# Each is a .safetensors file. All but the first hold an array for each output.
PARTS = ("inputs", "observed", "expected", "exact", "sigma")

_MAX_KEY = 60


@dataclass(frozen=True)
class Input:
    """A tensor that the program starts from."""

    key: str  # its name in the script
    name: str | None  # the user's own: of an argument, or the dotted one of a weight
    role: str  # "argument", "weight", or else "input", "constant", "random" or "opaque"
    dtype: str
    shape: tuple[int, ...]
    memory: str  # the array among the inputs that holds it; aliases share one
    # In elements of a flat `memory`. None if `memory` is the tensor itself.
    strides: tuple[int, ...] | None = None
    offset: int = 0
    conjugate: bool = False
    requires_grad: bool = False
    device: str = "cpu"


@dataclass(frozen=True)
class Output:
    key: str  # of its arrays
    path: Path  # its place among nested outputs


@dataclass(frozen=True)
class Case:
    verdict: Verdict
    outputs: list[Output]
    arrays: dict[str, dict[str, Array]]  # by part, then by key; any may be missing
    inputs: list[Input] = field(default_factory=list)
    limit: float | None = None  # an element is wrong beyond this many sigma
    call: dict[str, Any] | None = None  # the arguments and the seed
    contract: dict[str, Any] | None = None
    backend: str | None = None
    device: str | None = None
    test: dict[str, Any] | None = None  # its id, the side that is observed, its rtol and atol

    def part(self, name: str) -> dict[str, Array]:
        return self.arrays.get(name, {})


class Keys:
    """Distinct Python names in ASCII, so that no user's text is ever code."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def new(self, text: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", text)[-_MAX_KEY:].strip("_")
        key = stem = stem if stem[:1].isalpha() else f"t_{stem}".rstrip("_")
        while key in self._taken or keyword.iskeyword(key):
            self._counts[stem] = self._counts.get(stem, 0) + 1
            key = f"{stem}_{self._counts[stem]}"
        self._taken.add(key)
        return key


def outputs_at(paths: Iterable[Path]) -> list[Output]:
    keys = Keys()
    return [Output(keys.new("_".join(map(str, ("output", *path)))), path) for path in paths]
