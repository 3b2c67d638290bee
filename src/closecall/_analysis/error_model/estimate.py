"""How far rounding may move each element of an output: the spread of the lanes."""

import cmath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.budget import require
from ..._precision import Precision
from ..._program.chunks import sizes
from ..._program.execute import VIEWS
from ..._program.ir import Program, Value
from . import quick
from .assignment import Storage
from .noise import Lane, finite, magnitude
from .pooling import pooled
from .replay import Lanes, Track
from .stacked import StackedReplay

# A scout's errors are this many times a lane's, so it crosses whatever a kernel may cross.
_SCOUT_GAIN = 4.0
# A jump counts as two sigma: well inside the limit, while many jumps together stay near the
# truth, since four times the noise makes four times as many and so twice their RMS.
_JUMP_SIGMAS = 2.0
# Lanes run together while their tensors take 32 MB. Each group repeats the exact replay and the
# rules, which cost as much as a few lanes, so that many may take up to 1 GB.
_LANE_ELEMENTS, _FEW_LANES, _MAX_LANE_ELEMENTS = 2**22, 8, 2**27
# As measured: a thorough rule holds about this many tensors like its input, and the statistics
# this many like the output.
_RULE_TEMPORARIES, _OUTPUT_TEMPORARIES = 9, 7
# Enough elements to tell how alike the lanes' errors are across an output.
_SAMPLE_SIZE = 2**13
# The error of a float64 value under this has a square that underflows: (1e-140 * 1e-16)^2.
_UNSQUARABLE = 1e-140


@dataclass(frozen=True)
class Effort:
    lanes: int
    thorough: bool = True
    scouts: bool = False
    errs_wide: bool = False  # for a map of the errors, in which a false stray would hide a place


@dataclass
class Envelope:
    exact: Tensor
    sigma: Tensor  # without the rounding of the output itself; for integers, the widest miss
    samples: Tensor  # lanes by elements: the errors of every `stride`-th element
    stride: int
    unsettled: Tensor | None  # where only some lanes are finite
    is_rounded: bool
    can_jump: bool


def envelopes(program: Program, contract: Precision, effort: Effort, seed: int) -> list[Envelope]:
    return envelopes_on({}, Storage(program, contract), effort, seed)


def envelopes_on(
    given: Mapping[Value, Tensor], storage: Storage, effort: Effort, seed: int
) -> list[Envelope]:
    """With other data for some of the program's leaves."""
    is_quick = not (effort.thorough or given) and quick.suits(storage.program)
    replay = quick.QuickReplay if is_quick else StackedReplay
    spreads: list[_Spread] = []
    for lanes in _groups(storage.program, effort, seed):
        tracks = replay(storage, lanes, given).outputs()
        spreads = spreads or [_Spread(track) for track in tracks]
        for spread, track in zip(spreads, tracks, strict=True):
            spread.add(track, effort.scouts)
    return [spread.envelope(effort) for spread in spreads]


def _groups(program: Program, effort: Effort, seed: int) -> Iterator[list[Lane]]:
    gains = (1.0, _SCOUT_GAIN) if effort.scouts else (1.0,)
    peak, largest = _peak_size(program), max(sizes(program), default=0)
    each = len(gains) * max(peak, 1)
    together = max(1, min(_FEW_LANES, _MAX_LANE_ELEMENTS // each), _LANE_ELEMENTS // each)
    temporaries = _RULE_TEMPORARIES if effort.thorough else 1
    in_hand = min(together, effort.lanes) * each + peak + temporaries * largest
    in_hand += _OUTPUT_TEMPORARIES * sum(value.size for value in program.outputs)
    require(8 * in_hand, f"a step of {largest:,} elements, which cannot be cut into blocks,")
    seeds = range(seed << 8, (seed << 8) + effort.lanes)
    for start in range(0, effort.lanes, together):
        yield [Lane(each, gain) for each in seeds[start : start + together] for gain in gains]


def _peak_size(program: Program) -> int:
    live = peak = 0
    for node in program.nodes:
        live += sum(value.size for value in node.results if node.name not in VIEWS)
        peak = max(peak, live)
        for value in program.last_uses[node]:
            if value.node is not None and value.node.name not in VIEWS:
                live -= value.size
    return peak


class _Spread:
    """Running statistics of the lanes of one output."""

    def __init__(self, track: Track) -> None:
        self.track = Track(track.exact, None, track.is_rounded, track.can_jump)
        self.is_float = track.exact.is_floating_point() or track.exact.is_complex()
        self.stride = (track.exact.numel() // _SAMPLE_SIZE) | 1  # odd, to visit every column
        self.scale, self.has_tiny_values = self._range(track.exact)
        self.widest: Tensor | None = None  # error of each element, where squares will not do
        self.squares: Tensor | None = None
        self.jump: Tensor | None = None
        self.unsettled: Tensor | None = None
        self.samples: list[Tensor] = []  # each of some lanes by elements
        self.known_variance = track.variance if track.variance is None else finite(track.variance)

    def _range(self, exact: Tensor) -> tuple[float, bool]:
        """A divisor that keeps the squares of float64 errors in range; and if it fails some."""
        if not (self.is_float and exact.numel()):
            return 1.0, False
        sample = finite(exact.flatten()[:: self.stride].abs())
        size = sample.max().item()
        scale = size if size and not 1e-60 < size < 1e60 else 1.0
        return scale, bool(((sample > 0) & (sample < _UNSQUARABLE * scale)).any())

    def add(self, track: Track, has_scouts: bool) -> None:
        for error, far in self._errors([] if track.lanes is None else track.lanes, has_scouts):
            if not self.is_float:
                self._widen_jump(error.abs() if far is None else error.abs().maximum(far.abs()))
                continue
            self.samples.append(
                error.reshape(len(error), error[0].numel())[:, :: self.stride].clone()
            )
            if far is not None:
                self._widen_jump((far - _SCOUT_GAIN * error).abs().minimum(far.abs()))
            if self.has_tiny_values:
                widest = error.abs().amax(0)
                self.widest = widest if self.widest is None else self.widest.maximum(widest)
            self._add_squares(magnitude(error if self.scale == 1 else error / self.scale))

    def _errors(self, lanes: Lanes, has_scouts: bool) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Those of one lane or of all along a first dimension, and those of their scouts."""
        if isinstance(lanes, Tensor):
            both = self._error(lanes)
            yield (both[::2], both[1::2]) if has_scouts else (both, None)
            return
        errors = (self._error(lane[None]) for lane in lanes)
        for error in errors:
            yield error, next(errors) if has_scouts else None

    def _add_squares(self, sizes: Tensor) -> None:
        if len(sizes) == 1 and self.squares is not None:
            self.squares.addcmul_(sizes[0], sizes[0])
            return
        squares = sizes[0].square() if len(sizes) == 1 else sizes.square().sum(0)
        self.squares = squares if self.squares is None else self.squares.add_(squares)

    def _error(self, lane: Tensor) -> Tensor:
        exact = self.track.exact
        if not self.is_float:
            return lane.double() - exact.double()
        error = lane - exact
        if cmath.isfinite(error.sum().item()):
            return error
        differs = ~error.isfinite() & (lane != exact) & ~(lane.isnan() & exact.isnan())
        differs = differs.any(0)
        self.unsettled = differs if self.unsettled is None else self.unsettled | differs
        return finite(error)

    def _widen_jump(self, size: Tensor) -> None:
        size = size.amax(0) if len(size) > 1 else size[0]
        self.jump = size if self.jump is None else self.jump.maximum(size)

    def _draw_into_samples(self, variance: Tensor) -> None:
        exact, variance = (x.flatten()[:: self.stride] for x in (self.track.exact, variance))
        noise = Lane(0).scatter(variance.sqrt(), exact, 0)
        self.samples = [sample + noise for sample in self.samples] or [noise[None]]

    def envelope(self, effort: Effort) -> Envelope:
        exact = self.track.exact
        sigma = torch.zeros((), dtype=torch.float64).expand(exact.shape)
        variance = None
        if self.squares is not None:
            variance = self.squares.div_(effort.lanes) if effort.lanes > 1 else self.squares
            variance = pooled(variance, exact, effort.lanes, effort.errs_wide)
        if self.known_variance is not None and self.scale == 1:
            self._draw_into_samples(self.known_variance)
            variance = self.known_variance if variance is None else variance + self.known_variance
        if variance is not None:
            sigma = variance.sqrt() if self.scale == 1 else variance.sqrt() * self.scale
        if self.widest is not None:
            sigma = sigma.where(
                exact.abs() >= _UNSQUARABLE * self.scale, sigma.maximum(self.widest)
            )
        if self.jump is not None:
            # Past a mere corner the error grows with the noise, so a scout's is scaled back.
            sigmas = _JUMP_SIGMAS if self.track.can_jump else _SCOUT_GAIN
            sigma = sigma.maximum(self.jump / (sigmas if self.is_float else 1))
        samples = torch.cat(self.samples) if self.samples else torch.zeros(0, 0)
        flags = self.track.is_rounded, self.track.can_jump
        return Envelope(exact, sigma, samples, self.stride, self.unsettled, *flags)
