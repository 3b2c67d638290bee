"""Optimiser steps."""

import torch
from torch import rand, randn

from .kit import case, normal

_steps = {}


def adam(p, g, m, v, step):
    m.mul_(0.9).add_(g, alpha=0.1)
    v.mul_(0.99).add_(g * g, alpha=0.01)
    p.sub_(0.1 * (m / (1 - 0.9**step)) / ((v / (1 - 0.99**step)).sqrt() + 1e-8))


def adam_in(step=3, scale=1.0):
    moments = normal(200, 200, scale=scale)
    return lambda: (randn(200), *moments(), (rand(200) + 0.1) * scale**2, step)


@case(adam, adam_in())
def adam_with_folded_corrections(p, g, m, v, step):
    """Three written arguments, a second moment that is not negative and a step from one."""
    m.lerp_(g, 0.1)
    v.copy_(0.99 * v + 0.01 * g.square())
    root = (1 - 0.99**step) ** 0.5
    p.addcdiv_(m, v.sqrt() + 1e-8 * root, value=-0.1 * root / (1 - 0.9**step))


@case(adam, adam_in(), adam_in(scale=1e-6))
def adam_has_epsilon_under_the_root(p, g, m, v, step):
    """Shows for small gradients."""
    m.lerp_(g, 0.1)
    v.lerp_(g * g, 0.01)
    p.sub_(0.1 * (m / (1 - 0.9**step)) * (v / (1 - 0.99**step) + 1e-8).rsqrt())


@case(adam, adam_in(3), adam_in(40), stateful=True)
def adam_bakes_in_the_first_step(p, g, m, v, step):
    """The step is captured once for each shape, as in a replayed graph."""
    adam(p, g, m, v, _steps.setdefault(p.shape, step))


def clipped(a, b, limit):
    factor = (limit / ((a.square().sum() + b.square().sum()).sqrt() + 1e-6)).clamp(max=1)
    return a * factor, b * factor


def clip_in(scale, dtype=torch.float32):
    return lambda: (*normal((12, 20), (50,), scale=scale, dtype=dtype)(), 1.0)


@case(clipped, clip_in(1, torch.bfloat16))
def clipping_from_partial_norms(a, b, limit):
    """Two tensors of unrelated shapes share one norm."""
    norm = torch.hypot(a.float().square().sum().sqrt(), b.float().square().sum().sqrt())
    factor = (limit * (norm + 1e-6).reciprocal()).clamp(max=1)
    return (a.float() * factor).to(a.dtype), (b.float() * factor).to(b.dtype)


@case(clipped, clip_in(1), clip_in(0.01))
def clipping_also_enlarges(a, b, limit):
    """Small gradients are scaled up to the limit."""
    factor = limit / (torch.hypot(a.norm(), b.norm()) + 1e-6)
    return a * factor, b * factor


def nesterov(p, g, velocity, decay):
    g = g + decay * p
    velocity.mul_(0.9).add_(g)
    return p.sub_(0.05 * (g + 0.9 * velocity))


def sgd_in(decay):
    return lambda: (*normal(*[(10, 24)] * 3)(), decay)


@case(nesterov, sgd_in(0.01))
def nesterov_expanded(p, g, velocity, decay):
    """Uses the old velocity in one expression."""
    g = torch.add(g, p, alpha=decay)
    p.sub_(0.095 * g + 0.0405 * velocity)
    velocity.copy_(g + 0.9 * velocity)
    return p


@case(nesterov, sgd_in(0.0), sgd_in(0.1))
def nesterov_decays_outside_the_momentum(p, g, velocity, decay):
    """Right without weight decay."""
    return nesterov(p.mul_(1 - 0.05 * decay), g, velocity, 0.0)


def trust(p, update):
    a, b = p.norm(), update.norm()
    return p - 0.01 * torch.where((a > 0) & (b > 0), a / b, 1) * update


@case(trust, normal((12, 20), (12, 20)))
def trust_ratio_on_the_host(p, update):
    """Norms in double, with a guard for zero."""
    a, b = p.double().norm().item(), update.double().norm().item()
    return p - update * (0.01 * (a / b if a > 0 and b > 0 else 1))


@case(trust, normal((12, 20), (12, 20)), lambda: (torch.zeros(12, 20), randn(12, 20)))
def trust_ratio_freezes_zero_parameters(p, update):
    """A layer that starts at zero never moves."""
    return p - 0.01 * p.norm() / update.norm().clamp(min=1e-30) * update


def factored(g, rows, columns):
    return g / (rows[:, None] * columns / rows.mean()).sqrt()


@case(factored, lambda: (randn(12, 20), rand(12) + 0.01, rand(20) + 0.01))
def factored_moment_without_the_outer_product(g, rows, columns):
    """Both factors are positive."""
    return g * (rows / rows.mean()).rsqrt()[:, None] * columns.rsqrt()


def unscaled(g, inverse):
    return g * inverse, (~g.isfinite()).any()


def overflowed(value):
    def build():
        g = randn(300)
        g[17] = value
        return g, torch.tensor(2.0**-10)

    return build


@case(unscaled, overflowed(1.0))
def overflow_found_by_subtraction(g, inverse):
    """A value minus itself is zero only when it is finite."""
    return inverse * g, (g - g != 0).any()


@case(unscaled, overflowed(1.0), overflowed(torch.nan))
def overflow_check_misses_nan(g, inverse):
    """A comparison with the largest float is false for NaN."""
    return g * inverse, (g.abs() > torch.finfo(g.dtype).max).any()


def averaged(average, p, decay, out):
    return torch.add(average * decay, p, alpha=1 - decay, out=out)


@case(averaged, lambda: (randn(9, 30).half(), randn(9, 30).half(), 0.99, torch.zeros(9, 30).half()))
def moving_average_into_a_buffer(average, p, decay, out):
    """An output buffer whose old contents do not matter."""
    assert out.shape == average.shape == p.shape
    return out.copy_(average.float() * decay + p.float() * (1 - decay))
