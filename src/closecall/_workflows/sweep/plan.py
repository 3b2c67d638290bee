"""What a sweep covers, as plain data that travels to each worker."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple

from ..._core.errors import InputError

DEFAULT_PRECISION = "auto"
DTYPES = (
    *("float64", "float32", "float16", "bfloat16", "complex128", "complex64"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)
_ALIASES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_ALIASES |= {"double": "float64", "float": "float32", "half": "float16"}
_BACKWARD = "backward"


@dataclass(frozen=True)
class Target:
    """What is under test, and the terms on which each of its samples is judged."""

    device: str
    backend: str | None
    precision: str
    timeout: float  # seconds for one step of one sample

    @property
    def name(self) -> str:
        """It starts each test's name, so it holds no path."""
        device = self.device.partition(":")[0]
        if self.backend is None:
            return device
        backend = self.backend.rpartition(":")[2]
        return backend if device == "cpu" else f"{backend}+{device}"

    @property
    def is_plain_cpu(self) -> bool:
        return self.backend is None and self.device == "cpu"


class SampleId(NamedTuple):
    op: str  # the OpInfo's name, and its variant if it has one
    dtype: str
    sample: str  # a position in OpInfo's list, or the name of a large sample
    backward: bool

    def __str__(self) -> str:
        return "/".join([self.op, self.dtype, self.sample, *[_BACKWARD] * self.backward])

    @classmethod
    def parse(cls, text: str) -> "SampleId":
        """With or without the target's name in front."""
        parts = text.removesuffix(f"/{_BACKWARD}").split("/")
        if len(parts) not in (3, 4):
            raise InputError(f"--only takes a test's name, such as sum/float32/3, not {text!r}")
        op, dtype, sample = parts[-3:]
        return cls(op, dtype_named(dtype), sample, text.endswith(f"/{_BACKWARD}"))


class Shard(NamedTuple):
    part: int = 0
    parts: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """CI matrices count from 0 or from 1, so N/N is another name for 0/N."""
        found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text.strip())
        if not found or not int(found[2]) or int(found[1]) > int(found[2]):
            raise InputError(f"--shard takes I/N with I from 1 to N, such as 2/4, not {text!r}")
        return cls(int(found[1]) % int(found[2]), int(found[2]))

    def holds(self, sample: SampleId) -> bool:
        """By name, so that a sample stays in its shard when others are added."""
        return zlib.crc32(str(sample).encode()) % self.parts == self.part


@dataclass(frozen=True)
class SweepPlan:
    target: Target
    ops: tuple[str, ...] | None  # None for all
    dtypes: tuple[str, ...]
    gradients: bool
    samples: int | None  # of OpInfo's own, for each op and dtype; None for all
    shard: Shard
    only: SampleId | None


def dtype_named(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in DTYPES:
        raise InputError(f"there is no dtype {text!r}; the dtypes are {', '.join(DTYPES)}")
    return name


def choose_ops(wanted: Iterable[str] | None, names: dict[str, str]) -> list[str]:
    """`names` gives the plain name for each full one. A plain name covers its variants."""
    if wanted is None:
        return list(names)
    known = {*names, *names.values()}
    chosen = {_known(name, known) for name in wanted}
    return [full for full, plain in names.items() if chosen & {full, plain}]


def _known(name: str, known: set[str]) -> str:
    bare = name.removeprefix("torch.")
    if found := next((each for each in (name, bare, f"nn.functional.{bare}") if each in known), ""):
        return found
    near = sorted(each for each in known if each.endswith(f".{bare}"))
    near = near or get_close_matches(bare, sorted(known), n=3)
    near = near or get_close_matches(f"nn.functional.{bare}", sorted(known), n=3, cutoff=0.9)
    hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
    raise InputError(f"there is no op {name!r} in PyTorch's OpInfo{hint}")
