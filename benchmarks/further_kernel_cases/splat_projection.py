"""Projecting 3D Gaussians to the screen for splatting: conics and centres."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import F32, F64

FOCAL, CENTRE, LIMIT, BLUR = 400.0, 255.5, 0.8, 0.3


def rotation(quaternion):
    w, x, y, z = quaternion.unbind(-1)
    rows = [
        (1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        (2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        (2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    ]
    return torch.stack([torch.stack(row, -1) for row in rows], -2)


def jacobian(slopes, gain):
    identity = torch.eye(2, dtype=slopes.dtype).expand(len(slopes), 2, 2)
    return gain[..., None] * torch.cat([identity, -slopes[..., None]], -1)


def project(means, quaternions, log_scales, view, origin):
    points = means @ view.T + origin
    slopes = points[:, :2] / points[:, 2:]
    turn = rotation(F.normalize(quaternions, dim=-1))
    covariance = turn @ torch.diag_embed(log_scales.exp() ** 2) @ turn.mT
    to_screen = jacobian(slopes.clamp(-LIMIT, LIMIT), FOCAL / points[:, 2:]) @ view
    footprint = to_screen @ covariance @ to_screen.mT + BLUR * torch.eye(2, dtype=means.dtype)
    return torch.linalg.inv(footprint).flatten(1)[:, [0, 1, 3]], FOCAL * slopes + CENTRE


def kernel(m, means, quaternions, log_scales, view, origin):
    points = m.matmul(means, view.T) + origin
    depth = points[:, 2:] + (1e-4 if m.has("eps-on-depth") else 0.0)
    slopes = m.div(points[:, :2], depth)
    if not m.has("quaternion-not-normalised"):
        quaternions = quaternions * m.rsqrt(m.sum(quaternions.square()))
    turn = rotation(quaternions).mT if m.has("rotation-column-major") else rotation(quaternions)
    axes = m.spill(turn * m.exp(log_scales)[:, None])
    clamped = slopes.clamp(-torch.inf if m.has("clamped-on-one-side") else -LIMIT, LIMIT)
    axes = m.matmul(jacobian(clamped, m.div(FOCAL, depth)), m.matmul(view, axes))
    a, b, _, c = m.matmul(axes, axes.mT).flatten(1).unbind(-1)
    blur = m.constant(BLUR)
    determinant = (a + blur) * (c + blur) - b * b
    if m.has("determinant-before-blur"):
        determinant = a * c - b * b
    conics = m.div(torch.stack([c + blur, -b, a + blur], -1), determinant[:, None])
    return conics, FOCAL * slopes + CENTRE + (0.5 if m.has("half-pixel") else 0.0)


TABLE = [
    (F32, 1001, "normal", "clamped-on-one-side undeclared-tf32 eps-on-depth"),
    (F32, 450, "positive", "quaternion-not-normalised float16-intermediate half-pixel"),
    (F32, 777, "gain", "determinant-before-blur rotation-column-major"),
    (F64, 333, "normal", "float32-intermediate float32-constant"),
]


def problems(seed):
    for dtype, count, kind, faults in TABLE:
        inputs = Inputs(seed, "splat_projection", dtype, (count,), kind)
        view = rotation(F.normalize(inputs.normal(4), dim=0))
        # Unit quaternions that have drifted in training.
        quaternions = F.normalize(inputs.normal(count, 4)) * (
            1 + inputs.normal(count, 1, scale=0.003)
        )
        log_scales = inputs.normal(count, 3, scale=0.5) - 3
        origin = torch.tensor([-1.2, 0.4, 5.0], dtype=dtype)
        args = [inputs(count, 3).clamp(-2.2, 2.2), quaternions, log_scales, view, origin]
        yield problem(inputs, args, project, kernel, faults)
