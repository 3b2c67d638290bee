"""A Kalman filter's predict and update for many tracks; the kernel uses the square-root gain."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import F32, F64

PROCESS_NOISE = 0.1


def kalman(covariance, mean, measured, seen, transition, observation, noise):
    identity = torch.eye(len(transition), dtype=mean.dtype)
    mean = transition @ mean[..., None]
    covariance = transition @ covariance @ transition.T + PROCESS_NOISE * identity
    spread = observation @ covariance @ observation.T + torch.diag_embed(noise**2)
    gain = torch.linalg.solve(spread, observation @ covariance).mT * seen[:, None, None]
    mean = mean + gain @ (measured[..., None] - observation @ mean)
    return (identity - gain @ observation) @ covariance, mean[..., 0]


def whiten(m, spread, right):
    """Apply the inverse of the Cholesky factor, by elimination."""
    rows, whitened = torch.cat([spread, right], -1), []
    for i in range(spread.shape[-1]):
        jitter = 1e-4 if m.has("jitter-on-pivot") else 0.0
        pivot = rows[:, :1] * m.rsqrt(rows[:, :1, i, None] + jitter)
        whitened.append(pivot[..., spread.shape[-1] :])
        rows = rows[:, 1:] - pivot[..., i + 1 : spread.shape[-1]].mT * pivot
    return torch.cat(whitened, 1)


def kernel(m, covariance, mean, measured, seen, transition, observation, noise):
    drift = m.constant(PROCESS_NOISE) * torch.eye(len(transition), dtype=mean.dtype)
    before, mean = mean[..., None], m.matmul(transition, mean[..., None])
    if m.has("noise-before-transition"):
        covariance, drift = covariance + drift, 0.0
    right = transition if m.has("transpose-missed") else transition.T
    covariance = m.spill(m.matmul(m.matmul(transition, covariance), right) + drift)
    cross = m.matmul(observation, covariance)
    variance = noise if m.has("deviation-as-variance") else noise * noise
    spread = m.matmul(cross, observation.T) + torch.diag_embed(variance)
    expected = m.matmul(observation, before if m.has("innovation-from-old-mean") else mean)
    whitened = whiten(m, spread, torch.cat([cross, measured[..., None] - expected], -1))
    update = m.matmul(whitened[..., :-1].mT, whitened)
    masked = update * seen[:, None, None]
    shrink = update if m.has("missed-tracks-shrink") else masked
    return covariance - shrink[..., :-1], (mean + masked[..., -1:])[..., 0]


TABLE = [
    (F32, (100, 8, 4), "normal", "undeclared-tf32 jitter-on-pivot missed-tracks-shrink"),
    (F32, (211, 6, 3), "offset", "innovation-from-old-mean float16-intermediate"),
    (F32, (37, 15, 6), "heavy", "noise-before-transition deviation-as-variance bfloat16-operands"),
    (F64, (65, 9, 5), "wide", "float32-intermediate transpose-missed"),
]


def problems(seed):
    for dtype, (tracks, states, sensors), kind, faults in TABLE:
        inputs = Inputs(seed, "kalman", dtype, (tracks, states, sensors), kind)
        factor = inputs.normal(tracks, states, 2 * states, scale=(2 * states) ** -0.5)
        covariance, mean = factor @ factor.mT, inputs(tracks, states)
        transition = torch.eye(states, dtype=dtype) + inputs.weight(states, states) / 10
        observation = inputs.weight(states, sensors).T.contiguous()
        measured = mean @ (observation @ transition).T + inputs.normal(tracks, sensors)
        noise = 0.5 + inputs(tracks, sensors, kind="positive")
        args = [(covariance + covariance.mT) / 2, mean, measured, inputs.normal(tracks) > -1.3]
        yield problem(inputs, [*args, transition, observation, noise], kalman, kernel, faults)
