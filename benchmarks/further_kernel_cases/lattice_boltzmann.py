"""One D2Q9 lattice Boltzmann step with bounce-back: the populations and the velocity."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import F16, F32, F64
from wider_kernel_cases.parts import wide

OMEGA = 1.7
DIRECTIONS = [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (1, -1), (-1, -1), (-1, 1)]
OPPOSITE = [0, 3, 4, 1, 2, 7, 8, 5, 6]
WEIGHTS = [4 / 9] + [1 / 9] * 4 + [1 / 36] * 4


def equilibrium(density, velocity):
    along = torch.einsum("qd,dhw->qhw", density.new_tensor(DIRECTIONS), velocity)
    series = 1 + 3 * along + 4.5 * along**2 - 1.5 * velocity.square().sum(0)
    return density.new_tensor(WEIGHTS)[:, None, None] * density * series


def step(populations, solid):
    f = torch.stack([p.roll(c, (0, 1)) for p, c in zip(wide(populations), DIRECTIONS, strict=True)])
    density = f.sum(0)
    velocity = torch.einsum("qd,qhw->dhw", f.new_tensor(DIRECTIONS), f) / density
    f = torch.where(solid, f[OPPOSITE], f - OMEGA * (f - equilibrium(density, velocity)))
    return f.to(populations.dtype), (velocity * ~solid).to(populations.dtype)


def pull(m, populations):
    _, height, width = populations.shape
    dy, dx = torch.tensor(DIRECTIONS).T[..., None, None]
    y, x = (torch.arange(height)[:, None] - dy) % height, torch.arange(width) - dx
    if m.has("edge-clamped"):
        x = x.clamp(0, width - 1)
    elif not m.has("wraps-into-next-row"):
        x = x % width
    address = (y * width + x) % (height * width)
    return populations.flatten(1).gather(1, address.flatten(1)).view_as(populations)


def kernel(m, populations, solid):
    f = pull(m, populations)
    cy, cx = f.new_tensor(DIRECTIONS).T[..., None, None]
    density = m.sum(f, 0)
    divisor = 1.0 if m.has("momentum-as-velocity") else density
    uy, ux = (m.spill(m.div(m.sum(c * f, 0), divisor)) for c in (cy, cx))
    along = 3 * (cy * uy + cx * ux)
    base = 1 - 1.5 * (ux * ux + (uy * ux if m.has("speed-typo") else uy * uy))
    weights = [round(w, 4) if m.has("weights-to-four-places") else m.constant(w) for w in WEIGHTS]
    target = f.new_tensor(weights)[:, None, None] * density * (base + along * (1 + along / 2))
    relaxed = (1 - OMEGA) * f + OMEGA * m.store(target)
    opposite = [0, 3, 4, 1, 2, 8, 7, 6, 5] if m.has("diagonals-mirrored") else OPPOSITE
    bounced = (relaxed if m.has("solid-cells-collide") else f)[opposite]
    return torch.where(solid, bounced, relaxed), torch.cat([uy, ux]) * ~solid


TABLE = [
    (F32, (23, 37), "normal", "weights-to-four-places float16-intermediate wraps-into-next-row"),
    (F32, (16, 50), "positive", "momentum-as-velocity solid-cells-collide"),
    (F64, (19, 21), "normal", "float32-constant float32-accumulator speed-typo"),
    (F16, (30, 30), "normal", "diagonals-mirrored edge-clamped bfloat16-accumulator speed-typo"),
]


def problems(seed):
    for dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "lattice_boltzmann", dtype, shape, kind)
        density = 1 + inputs.normal(*shape, scale=0.01, dtype=F64)
        f = equilibrium(density, inputs(2, *shape, scale=0.08, dtype=F64))
        f = f * (1 + inputs.normal(9, *shape, scale=0.02, dtype=F64))
        yield problem(inputs, [f.to(dtype), inputs.normal(*shape) > 1.3], step, kernel, faults)
