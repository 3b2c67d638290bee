"""Lennard-Jones forces and each atom's energy in a periodic box, with a shifted-force cutoff."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import F32, F64

from .parts import held

CUTOFF, SPACING = 2.5, 1.15
EDGE_ENERGY = 4 * (CUTOFF**-12 - CUTOFF**-6)
EDGE_FORCE = 24 * (2 * CUTOFF**-13 - CUTOFF**-7)


def lennard_jones(positions, box):
    apart = positions[:, None] - positions
    apart = apart - box * (apart / box).round()
    itself = torch.eye(len(positions), dtype=torch.bool)
    r = apart.norm(dim=-1).masked_fill(itself, 2 * CUTOFF)
    force = (24 * (2 * r**-13 - r**-7) - EDGE_FORCE) * (r < CUTOFF)
    energy = (4 * (r**-12 - r**-6) - EDGE_ENERGY + (r - CUTOFF) * EDGE_FORCE) * (r < CUTOFF)
    return ((force / r)[..., None] * apart).sum(1), energy.sum(1) / 2


def neighbour_list(m, positions, box):
    """Each atom's neighbours in order of index, padded with the atom itself."""
    apart = (positions[:, None] - positions).abs()
    is_near = apart.minimum(box - apart).square().sum(-1) < (CUTOFF + 0.1) ** 2
    is_near.fill_diagonal_(False)
    room = int(is_near.sum(-1).max()) - (5 if m.has("list-overflows") else 0)
    listed = is_near.byte().argsort(dim=-1, descending=True, stable=True)[:, :room]
    return torch.where(is_near.gather(1, listed), listed, torch.arange(len(positions))[:, None])


def kernel(m, positions, box):
    apart = positions[:, None] - positions[neighbour_list(m, positions, box)]
    box = box[0] if m.has("box-taken-as-cube") else box
    apart = held(m, apart - box * m.div(apart, box).round())
    squared = m.sum(apart * apart)
    limit = (CUTOFF + 0.1) ** 2 if m.has("skin-not-excluded") else CUTOFF**2
    counts = (squared > 0) & (squared < limit)
    squared = squared.masked_fill(~counts, 1)
    inverse = m.rsqrt(squared)
    second = inverse * inverse if m.streaming or m.order == "serial" else m.div(1.0, squared)
    sixth, edge_force = second * second * second, m.constant(EDGE_FORCE)
    force = 48 * sixth * (sixth - 0.5) * second - edge_force * inverse
    energy = 4 * sixth * (sixth - 1) - m.constant(EDGE_ENERGY)
    if not m.has("energy-lacks-linear-term"):
        energy = energy + (squared * inverse - CUTOFF) * edge_force
    share = 1 if m.has("pairs-counted-twice") else 0.5
    return m.sum(force * counts * apart, 1)[:, 0], m.sum(energy * counts, 1)[:, 0, 0] * share


TABLE = [  # the number is how far atoms stray from the lattice
    (F32, (7, 8, 9), 0.04, "list-overflows float16-intermediate energy-lacks-linear-term"),
    (F32, (9, 7, 6), 0.08, "skin-not-excluded box-taken-as-cube pairs-counted-twice"),
    (F64, (6, 7, 7), 0.06, "float32-accumulator float32-constant list-overflows"),
]


def problems(seed):
    for dtype, cells, stray, faults in TABLE:
        inputs = Inputs(seed, "lennard_jones", dtype, cells)
        sites = torch.cartesian_prod(*(torch.arange(n, dtype=dtype) for n in cells))
        positions = (sites + 0.5) * SPACING + inputs(*sites.shape, scale=stray)
        args = [positions, torch.tensor(cells, dtype=dtype) * SPACING]
        yield problem(inputs, args, lennard_jones, kernel, faults)
