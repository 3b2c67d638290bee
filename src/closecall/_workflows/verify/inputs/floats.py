"""Other values for a float tensor. They are drawn in float64, from the default generator."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .recipe import REDRAWN, Shape
from .structure import structure_of

SIGNED, NAN, ALL_NAN = "both signs", "some NaN", "all NaN"
OWN_SIGN = SMALL, LARGE = "of size 0.0001, with its own sign", "of size 50, with its own sign"
# Budget: so many of the example's values stand for its distribution.
_MAX_KEPT = 2**14
# Calibrated: no data is this large; it stands for infinity, as -1e9 does in a mask.
_SENTINEL = 1e8
# Derived: a draw of fewer values may be whole numbers, or take only two, by chance.
_MIN_CODES = 8


def _normal(scale: float, offset: float = 0.0) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.randn_like(x) * scale + offset


def _some(x: Tensor, share: float, value: float | Tensor) -> Tensor:
    return torch.where(torch.rand_like(x) < share, value, x)


def _rows(x: Tensor) -> Tensor:
    """Whether each element is in the first row, or in one of every three after it."""
    rows = torch.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1)
    return (rows % 3 == 0).expand(x.shape) if x.ndim else rows[0] == 0


def _start(x: Tensor) -> Tensor:
    """The first three quarters of each row, so that a whole first tile is among them."""
    width = x.shape[-1] if x.ndim else 1
    return (torch.arange(width) < width * 3 // 4).expand(x.shape or (1,)).reshape(x.shape)


# Each of these takes a draw that is like the example.
MILD: dict[str, Callable[[Tensor], Tensor]] = {
    REDRAWN: lambda x: x,
    SIGNED: torch.randn_like,
    "negative": lambda x: -x.abs(),
    "positive": torch.abs,
}
# Derived: 6 passes the usual clamps; exp overflows float16 at 11 and float32 at 89; squares
# overflow float16 at 256, and values at 65,504, beyond which -1e4 masks nothing. 0.03 and 1e-3
# bring a mean square down to the usual epsilons, and at 1e-5 float16 is subnormal. An offset of 300
# takes two thirds of the bits of a one-pass variance in float32.
HARD: dict[str, Callable[[Tensor], Tensor]] = {
    "of size 50": _normal(50),
    "of size 0.001": _normal(1e-3),
    "near 300": _normal(1, 300),
    "near -10": _normal(1, -10),
    "tied": lambda x: (x / (x.abs().mean() + 1e-300)).round() * 0.5,
    "half zeros": lambda x: _some(x, 0.5, 0.0),
    "of size 6": _normal(6),
    "of size 400": _normal(400),
    "zero in some rows": lambda x: x.masked_fill(_rows(x), 0),
    "near -200": _normal(1, -200),
    "near 20": _normal(1, 20),
    "of size 0.03": _normal(0.03),
    "constant along rows": lambda x: x[..., :1].expand(x.shape) if x.ndim else x,
    "with outliers": lambda x: _some(x, 0.02, torch.randn_like(x) * 200),
    "ascending": lambda x: (torch.randn_like(x) * 10).sort().values,
    "descending": lambda x: (torch.randn_like(x) * 40).sort(descending=True).values,
    "of size 1e-05": _normal(1e-5),
    "of size 100,000": _normal(1e5),
    "near -100,000": _normal(1e3, -1e5),
    "all zero": torch.zeros_like,
    SMALL: lambda x: x * (1e-4 / (x.abs().mean() + 1e-300)),
    LARGE: lambda x: x * (50 / (x.abs().mean() + 1e-300)),
}
NOT_FINITE: dict[str, Callable[[Tensor], Tensor]] = {
    "some -inf": lambda x: _some(x, 0.1, -math.inf),
    "-inf at the start of each row": lambda x: x.masked_fill(_start(x), -math.inf),
    "some inf": lambda x: _some(x, 0.1, math.inf),
    NAN: lambda x: _some(x, 0.1, math.nan),
    ALL_NAN: lambda x: torch.full_like(x, math.nan),
}
# Whether each element has the higher of a mask's two values.
MASKS: dict[str, Callable[[Tensor], Tensor]] = {
    REDRAWN: lambda x: torch.rand_like(x) < 0.6,
    "clear at the start of each row": lambda x: ~_start(x),
    "set at the start of each row": _start,
    "clear in some rows": lambda x: (torch.rand_like(x) < 0.6) & ~_rows(x),
    "set in some rows": lambda x: (torch.rand_like(x) < 0.4) | _rows(x),
    "all set": lambda x: torch.ones_like(x, dtype=torch.bool),
    "all clear": lambda x: torch.zeros_like(x, dtype=torch.bool),
}


class Values:
    """The ways in which one tensor's values may vary."""

    modes: tuple[str, ...] = (REDRAWN,)
    kept: str | None = None  # what it has by design, and a kernel may therefore rely on

    def draw(self, shape: Shape, mode: str | None, sizes: dict[int, list[int]]) -> Tensor | None:
        """With no mode, as like the example as can be. None if the shape does not allow it.

        `sizes` gives, for each size in the example, what the dimensions that had it have now.
        """
        raise NotImplementedError


class Mask(Values):
    modes = tuple(MASKS)

    def __init__(self, example: Tensor, low: float, high: float) -> None:
        self._low, self._high = low, high
        self.kept = f"{low:g} or {high:g}" if example.is_floating_point() else None
        is_high = example.double() == high
        self._share = float(is_high.double().mean())
        # A mask that leaves nothing of a row is a case of its own.
        self._ends = [each for each in (True, False) if (is_high == each).any(-1).all()]

    def draw(self, shape: Shape, mode: str | None, sizes: dict[int, list[int]]) -> Tensor:
        noise = torch.rand(shape, dtype=torch.float64)
        is_high = MASKS[mode](noise) if mode else noise < self._share
        if mode in (None, REDRAWN) and is_high.ndim and is_high.numel():
            first = torch.randint(shape[-1], (*shape[:-1], 1))
            for step, end in enumerate(self._ends[: shape[-1]]):
                is_high.scatter_(-1, (first + step) % shape[-1], end)
        return torch.full_like(noise, self._low).masked_fill_(is_high, self._high)


class Codes(Values):
    """A few values, or whole numbers, which may stand for anything."""

    def __init__(self, example: Tensor) -> None:
        self._sample = thinned(example).clone()

    def draw(self, shape: Shape, mode: str | None, sizes: dict[int, list[int]]) -> Tensor:
        x = self._sample[torch.randint(len(self._sample), shape)]
        if mode and not x.is_floating_point() and len(self._sample.unique()) == 1:
            below = (x * torch.rand(shape)).long()  # a constant, such as a zero point, hides faults
            return below if x.any() else torch.randint(3, shape)
        return x


class Floats(Values):
    def __init__(self, example: Tensor, eps: float) -> None:
        kept = thinned(example)
        self.is_constant = bool(kept.min() == kept.max())
        self.structure = None if self.is_constant else structure_of(example, eps)
        if self.structure and self.structure.is_of_logits:
            kept = torch.special.ndtri(torch.linspace(0.001, 0.999, 999, dtype=torch.float64))
        elif self.structure and kept.any():
            kept = kept[kept != 0]
        is_data = kept.abs() < _SENTINEL
        is_data = is_data if is_data.any() else kept.isfinite()
        self._sample, self._is_data, self._sorted = kept, is_data, kept[is_data].sort().values
        self.low, self.high = float(self._sorted[0]), float(self._sorted[-1])
        self.has_one_sign = self.low >= 0 or self.high <= 0
        self.kept = self.structure.name if self.structure else None
        # One number is a scale, a step or a rate, and seldom means anything far from where it is.
        self.modes = (REDRAWN,) if example.numel() == 1 else (*MILD, *HARD, *NOT_FINITE)

    def draw(self, shape: Shape, mode: str | None, sizes: dict[int, list[int]]) -> Tensor | None:
        x = self._like(shape)
        if mode and self.is_constant:  # ones and zeros hide faults
            x = x * (0.5 + 0.45 * torch.rand_like(x)) if self.low else torch.rand_like(x) / 2
        x = {**MILD, **HARD, **NOT_FINITE}[mode or REDRAWN](x)
        if self.structure is None or not x.numel():
            return x
        try:
            x = self.structure.impose(x)
        except RuntimeError:
            return None
        return x if x.shape == shape and not x.isnan().any() else None

    def leaves_range(self, mode: str) -> bool:
        """The example's sign; or its bound, if that is one."""
        is_bounded = max(-self.low, self.high) <= 1
        return mode not in (REDRAWN, SMALL) and (mode != LARGE or is_bounded)

    def _like(self, shape: Shape) -> Tensor:
        """By the inverse of the example's distribution, so within its range and without ties."""
        last = len(self._sorted) - 1
        place = torch.rand(shape, dtype=torch.float64) * last
        below = place.long()
        x = self._sorted[below].lerp(self._sorted[(below + 1).clamp(max=last)], place - below)
        if self._is_data.all():
            return x
        chosen = torch.randint(len(self._sample), shape)
        return torch.where(self._is_data[chosen], x, self._sample[chosen])


class Complexes(Values):
    def __init__(self, example: Tensor, eps: float) -> None:
        is_unit = bool(((example.abs() - 1).abs() < 8 * eps).all())
        self._parts, self._is_unit = Floats(torch.view_as_real(example).flatten(), eps), is_unit
        self.modes = (REDRAWN,) if is_unit else (*MILD, *HARD)

    def draw(self, shape: Shape, mode: str | None, sizes: dict[int, list[int]]) -> Tensor | None:
        real, imag = (self._parts.draw(shape, mode, sizes) for _ in range(2))
        if real is None or imag is None:
            return None
        return torch.complex(real, imag).sgn() if self._is_unit else torch.complex(real, imag)


def float_values(example: Tensor, name: str) -> Values:
    eps = torch.finfo(example.dtype).eps
    if example.is_complex():
        return Complexes(example.to(torch.complex128), eps)
    x = example.double()
    distinct = thinned(x).unique().tolist()
    if len(distinct) == 1 and "mask" in name.lower() and distinct[0] in (0, 1):
        return Mask(x, *((0, 1) if distinct[0] else (-math.inf, 0)))
    if not any(map(math.isfinite, distinct)):
        return Codes(x)
    floats = Floats(x, eps)
    if floats.is_constant or x.numel() < _MIN_CODES:
        return floats
    is_logits = floats.structure is not None and floats.structure.is_of_logits
    if len(distinct) == 2 and not is_logits:
        return Mask(x, *distinct)
    is_whole = all(each % 1 == 0 and abs(each) * eps < 0.25 for each in distinct)
    return Codes(x) if is_whole and not floats.structure else floats


def thinned(x: Tensor) -> Tensor:
    return x.flatten()[:: x.numel() // _MAX_KEPT | 1]
