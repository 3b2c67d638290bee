"""One step of AdamW: the new parameter and both new moments."""

from functools import partial

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F32, F64

RATE, BETAS, EPS, DECAY, STEP = 1e-2, (0.9, 0.999), 1e-8, 0.1, 20


def written_out(param, grad, mean, square):
    mean = BETAS[0] * mean + (1 - BETAS[0]) * grad
    square = BETAS[1] * square + (1 - BETAS[1]) * grad**2
    update = mean / (1 - BETAS[0] ** STEP) / ((square / (1 - BETAS[1] ** STEP)).sqrt() + EPS)
    return param - RATE * (update + DECAY * param), mean, square


def optimiser(param, grad, mean, square, **options):
    param, mean, square = param.clone(), mean.clone(), square.clone()
    param.grad = grad
    adam = torch.optim.AdamW([param], RATE, BETAS, EPS, DECAY, **options)
    adam.state[param] = {"step": torch.tensor(STEP - 1.0), "exp_avg": mean, "exp_avg_sq": square}
    adam.step()
    return param.detach(), mean, square


def blend(m, old, new, beta):
    if m.order in ("library", "shuffled"):
        return old + m.store(m.store(new - old) * (1 - beta))
    return m.store(old * beta) + m.store(new * (1 - beta))


def kernel(m, param, grad, mean, square):
    first, second = map(m.constant, BETAS)
    if m.has("decay-added-to-gradient"):
        grad = grad + DECAY * param
    shrink = 0.0 if m.has("decay-dropped") or m.has("decay-added-to-gradient") else RATE * DECAY
    mean = m.spill(blend(m, mean, grad, first))
    square = m.spill(blend(m, square, m.store(grad * grad), second))
    step = STEP - 1 if m.has("step-off-by-one") else STEP
    correction = (1 - second**step) ** 0.5
    eps = EPS / correction if m.has("eps-before-correction") else EPS
    root = m.store(m.store(m.div(m.store(square.sqrt()), correction)) + eps)
    update = m.store(m.store(m.div(mean, root)) * (RATE / (1 - first**step)))
    if m.order in ("serial", "pairwise"):
        return param - m.store(update + m.store(param * shrink)), mean, square
    return m.store(param * (1 - shrink)) - update, mean, square


TABLE = [
    (written_out, F32, "tiny", "eps-before-correction decay-dropped bfloat16-intermediate"),
    (optimiser, F32, "rows", "step-off-by-one bfloat16-intermediate one-wrong-element"),
    (optimiser, F64, "heavy", "float32-constant float32-intermediate eps-before-correction"),
    (written_out, BF16, "tiny", "decay-added-to-gradient last-row-unwritten"),
]


def problems(seed):
    shape = (48, 130)
    forms = {
        "written-out": written_out,
        "optimiser": optimiser,
        "fused": partial(optimiser, fused=True),
    }
    for reference, dtype, kind, faults in TABLE:
        inputs = Inputs(seed, "adamw", dtype, shape, kind)
        history = inputs(*shape, STEP, dtype=F64)
        past, ages = history[..., :-1], torch.arange(STEP - 2, -1, -1, dtype=F64)
        mean = past @ BETAS[0] ** ages * (1 - BETAS[0])
        square = past.square() @ BETAS[1] ** ages * (1 - BETAS[1])
        state = [t.to(dtype).contiguous() for t in (history[..., -1], mean, square)]
        args = [inputs.normal(*shape, scale=0.02), *state]
        others = {name: f for name, f in forms.items() if f is not reference}
        yield problem(inputs, args, reference, kernel, faults, correct=others)
