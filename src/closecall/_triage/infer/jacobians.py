"""Derivatives beside finite differences, either of which may be the wrong one."""

import math
from collections.abc import Sequence

from ..._core.finding import Finding
from ..._core.formats import FLOAT32, FLOAT64, Format, format_of
from ..message import Message
from .patterns import relation_in
from .stats import ElementPair, MessageStats, magnitude, paired

_ATOL, _RTOL = 1e-5, 1e-3  # Cited: the defaults of torch.autograd.gradcheck
# Calibrated: a function that jumps by d gives d / (2 step). From 1e-2 / step on, and a thousand
# times any analytical entry, that is no slope.
_JUMP, _JUMP_OVER_SLOPE = 1e-2, 1e3
_WHOLE = 1e-3  # Calibrated: a whole number printed with four decimals is at least this near to it
_GRID_CHANCE = 1e-3  # Calibrated: the largest chance that values lie on a grid by accident
# Calibrated: each of two results is a few roundings off, and a sum's terms may be coarser than it.
_GRID_ERRORS = 4
# Calibrated: of the largest entry. A float32 intermediate adds noise of eps / (2 step) = 6%, and
# with float32 inputs the step is itself inexact by more.
_WRONG, _WRONG_IN_FLOAT32 = 0.1, 0.5
_FEW_SLOPES = 3  # Calibrated: with zero, those of abs or a leaky ReLU
_MAX_SLOPES = 50  # Budget: they are compared in pairs, and a piecewise linear op has few
_NOISE_MARGIN = 30  # Calibrated: times eps / step, for JAX's differences of results near 1


def from_gradcheck(message: Message, dtype: str | None) -> Finding:
    pairs = paired(message.actual, message.expected)
    facts = {"symptom": "Jacobians that are not shown"}
    if not pairs:
        return Finding("undecided", None, "log_jacobian_unseen", facts)
    if found := _non_finite(pairs, message):
        return found
    stored = format_of(message.dtype or message.default_dtype or dtype) or FLOAT64
    step = message.step or 1.0
    wrong = [p for p in pairs if p.error > p.uncertainty + _ATOL + _RTOL * magnitude(p.expected)]
    if not wrong:
        return Finding("undecided", None, "log_jacobian_unseen", facts)
    is_projection = message.detail.get("mode") == "fast"
    found = _jump(pairs, step) or (None if is_projection else _entries(pairs, wrong, stored, step))
    worst = max(wrong, key=lambda each: each.error)
    sides = {"analytical": worst.actual, "numerical": worst.expected, "unit": stored.name}
    if found is None and is_projection and not worst.actual:
        found = Finding("bug", "zero-gradient", "log_zero_gradient", {"jumps": False})
    return found or Finding("undecided", None, "log_jacobians_differ", sides)


def against_differences(stats: MessageStats) -> Finding | None:
    """JAX's check_grads, which by default takes its differences in float32."""
    step = stats.message.step
    if step is None or not stats.finite:
        return None
    if jump := _jump(stats.finite, step):
        return jump
    format = stats.format or FLOAT32
    noise = _NOISE_MARGIN * format.eps / step
    if (stats.max_abs or math.inf) <= noise * max(stats.scale or 0, 1):
        facts = {"unit": format.name, "step": step, "symptom": "noise of finite differences"}
        return Finding("undecided", None, "log_difference_noise", facts)
    return None


def _non_finite(pairs: list[ElementPair], message: Message) -> Finding | None:
    analytical = not all(math.isfinite(magnitude(each.actual)) for each in pairs)
    numerical = not all(math.isfinite(magnitude(each.expected)) for each in pairs)
    if numerical:
        facts = {
            "both": analytical,
            "symptom": f"NaN in {'both' if analytical else 'numerical'} Jacobians",
        }
        return Finding("ill-posed", "non-finite", "log_jacobian_non_finite", facts, firm=analytical)
    if analytical:
        return Finding("bug", "non-finite", "log_gradient_non_finite")
    if not math.isfinite(message.figures.get("max_abs", 0.0)):  # among the entries not shown
        return Finding("undecided", None, "log_non_finite", {"non_finite_in": None})
    return None


def _jump(pairs: Sequence[ElementPair], step: float) -> Finding | None:
    slope = max(magnitude(each.actual) for each in pairs)
    sizes = [magnitude(each.expected) for each in pairs]
    largest = max(sizes)
    if largest < _JUMP_OVER_SLOPE * slope or largest * step < _JUMP:
        return None
    jumps = [each for each in sizes if each * step >= _JUMP]
    # Floor, argmax or a coin has no slope, and jumps by whole numbers.
    is_stepwise = all(abs(math.remainder(each * step * 2, 1)) < _WHOLE for each in jumps)
    if slope == 0 and not is_stepwise and len(jumps) > len(pairs) / 2 > 1:
        return Finding("bug", "zero-gradient", "log_zero_gradient", {"jumps": True})
    # A threshold is crossed by moving the few inputs near it; new draws move every result.
    cause = "random" if len(jumps) >= max(len(pairs) / 4, 4) else "kink"
    facts = {"numerical": largest, "step": step, "is_random": cause == "random"}
    return Finding("ill-posed", cause, "log_jump", facts)


def _entries(
    pairs: list[ElementPair], wrong: list[ElementPair], stored: Format, step: float
) -> Finding | None:
    if _is_kink(pairs, wrong):
        return Finding("ill-posed", "kink", "log_kink", {"numerical": wrong[0].expected})
    grid = _grid(pairs, step)
    if grid and _is_grid_noise(pairs, grid, stored, step):
        exponent = round(math.log2(grid * 2 * step))
        facts: dict[str, object] = {"grid": grid, "step": step, "exponent": exponent}
        if stored == FLOAT64:
            firm = len({magnitude(each.expected) for each in pairs}) > _FEW_SLOPES
            return Finding("precision-loss", "float32", "log_jacobian_grid", facts, firm=firm)
        facts |= {"unit": stored.name, "symptom": f"gradcheck in {stored.name}"}
        return Finding("ill-posed", "ill-conditioned", "log_coarse_differences", facts, firm=True)
    if not any(each.expected for each in pairs):  # too coarse a forward, or one that ignores x
        return None
    if not any(each.actual for each in pairs):
        return Finding("bug", "zero-gradient", "log_zero_gradient", {"jumps": False}, firm=True)
    return _wrong_gradient(pairs, wrong, stored, grid, step)


def _wrong_gradient(
    pairs: list[ElementPair],
    wrong: list[ElementPair],
    stored: Format,
    grid: float | None,
    step: float,
) -> Finding | None:
    largest = max(magnitude(each.expected) for each in pairs)
    if stored.is_half or largest * step > _JUMP:  # too steep for the step to resolve
        return None
    is_exact = stored == FLOAT64 and not grid
    if is_exact and (found := relation_in(wrong, _RTOL, is_whole=True)):
        return found
    least = max((_WRONG if is_exact else _WRONG_IN_FLOAT32) * largest, _GRID_ERRORS * (grid or 0))
    clear = [each for each in wrong if each.error > least]
    slopes = {each.actual for each in pairs}
    # Near a kink the difference lies between an op's two slopes. A smooth one has many.
    is_between = all(each.expected not in slopes for each in wrong)
    is_some_right = len(wrong) < sum(bool(each.expected) for each in pairs)
    is_near_kink = len(slopes) <= _FEW_SLOPES and is_between and is_some_right
    if not clear or is_near_kink or (len(clear) == 1 and len(slopes) <= _FEW_SLOPES):
        return None
    worst = max(clear, key=lambda each: each.error)
    facts = {"count": len(wrong), "analytical": worst.actual, "numerical": worst.expected}
    return Finding("bug", None, "log_wrong_gradient", facts)


def _is_kink(pairs: list[ElementPair], wrong: list[ElementPair]) -> bool:
    """At a kink the central difference is halfway between two slopes, and autograd picks one."""
    right = {each.actual for each in pairs if each.error <= each.uncertainty + _ATOL}
    slopes = right | {0.0} | {each.actual for each in wrong}
    if max(len(wrong), len(slopes)) > _MAX_SLOPES:
        return False

    def is_halfway(pair: ElementPair) -> bool:
        other = 2 * pair.expected - pair.actual
        return any(magnitude(other - slope) <= 2 * pair.uncertainty for slope in slopes)

    # With every entry half of its analytical one, a factor of 2 explains them as well.
    is_one_factor = all(magnitude(2 * p.expected - p.actual) <= 2 * p.uncertainty for p in wrong)
    is_one_slope = not any(each.actual for each in wrong) and len({p.expected for p in wrong}) == 1
    is_unambiguous = any(right) or not is_one_factor or is_one_slope
    return all(map(is_halfway, wrong)) and is_unambiguous


def _parts(value: complex) -> tuple[float, float]:
    return abs(value.real), abs(value.imag)


def _grid(pairs: list[ElementPair], step: float) -> float | None:
    """The coarsest 2^k / (2 step) that divides every numerical entry, if chance would not."""
    entries = {
        part: p.uncertainty for p in pairs for part in _parts(p.expected) if part > p.uncertainty
    }
    if not entries or not FLOAT32.tiny < min(entries) <= max(entries) < FLOAT32.largest:
        return None
    grid = 2.0 ** math.ceil(math.log2(min(entries) * 2 * step)) / (2 * step)
    while (
        math.prod(min(2 * uncertainty / grid, 1) for uncertainty in entries.values()) < _GRID_CHANCE
    ):
        if all(
            abs(math.remainder(entry, grid)) <= uncertainty
            for entry, uncertainty in entries.items()
        ):
            return grid
        grid /= 2
    return None


def _is_grid_noise(pairs: list[ElementPair], grid: float, stored: Format, step: float) -> bool:
    """Whether the grid is float32's, and accounts for the errors."""
    coarsest = grid
    entries = [part for each in pairs for part in _parts(each.expected) if part > each.uncertainty]
    # Larger results lie on coarser grids: follow those that a quarter of the entries lie on.
    while (
        sum(round(each / grid) % round(2 * coarsest / grid) == 0 for each in entries)
        > len(entries) / 4
    ):
        coarsest *= 2
    inexact_step = FLOAT32.eps / step if stored != FLOAT64 else 0.0
    is_float32 = grid * 2 * step < 2**12 * FLOAT32.eps  # of results up to 4,096
    return is_float32 and all(
        each.error <= _GRID_ERRORS * coarsest + inexact_step * magnitude(each.actual)
        for each in pairs
    )
