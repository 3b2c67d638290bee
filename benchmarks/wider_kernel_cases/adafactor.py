"""One step of Adafactor: the new parameter, and the second moments of its rows and columns."""

from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F32, F64
from more_kernel_cases.parts import dot

STEP, DECAY, RATE, WEIGHT_DECAY, EPS, SMALLEST = 12, -0.8, 0.05, 0.01, 1e-30, 1e-3


def rms(x):
    return x.norm() / x.numel() ** 0.5


def adafactor(param, grad, rows, columns):
    share, squares = STEP**DECAY, grad**2 + EPS
    rows, columns = rows.lerp(squares.mean(1), share), columns.lerp(squares.mean(0), share)
    update = grad * (rows / rows.mean()).rsqrt()[:, None] * columns.rsqrt()
    update = update / rms(update).clamp(min=1)
    rate = RATE * rms(param).clamp(min=SMALLEST)
    return param - rate * (update + WEIGHT_DECAY * param), rows, columns


def tiled_rms(m, x):
    return m.store(m.div(m.sum(dot(m, x, x), 0), x.numel()).sqrt())


def kernel(m, param, grad, rows, columns):
    share = m.constant((STEP + m.has("step-off-by-one")) ** DECAY)
    squares, stale = m.store(grad * grad) + EPS, rows
    width = -(-grad.shape[1] // 64) * 64 if m.has("mean-over-padding") else grad.shape[1]
    rows = m.store(rows * (1 - share) + m.store(m.div(m.sum(squares), width))[:, 0] * share)
    columns = m.store(columns * (1 - share) + m.store(m.mean(squares, 0))[0] * share)
    used = stale if m.has("stale-rows") else rows
    norm = m.store(m.mean(used))
    factor = m.store(m.rsqrt(m.store(m.div(used, norm))))[:, None]
    update = m.spill(m.store(grad * factor) * m.store(m.rsqrt(columns)))
    if m.has("clipped-by-row"):
        update = m.div(update, m.mean(update * update).sqrt().clamp_min(1))
    elif not m.has("not-clipped"):
        update = m.store(m.div(update, tiled_rms(m, update).clamp_min(1)))
    rate = m.store(RATE * tiled_rms(m, param).clamp_min(SMALLEST))
    decay = WEIGHT_DECAY * (RATE if m.has("decay-by-relative-rate") else rate)
    return param - m.store(m.store(rate * update) + m.store(decay * param)), rows, columns


TABLE = [
    (F32, (70, 190), "normal", "mean-over-padding float16-intermediate decay-by-relative-rate"),
    (F32, (130, 48), "rows", "stale-rows step-off-by-one"),
    (BF16, (48, 500), "tiny", "not-clipped mean-over-padding clipped-by-row"),
    (F64, (40, 75), "heavy", "float32-constant float32-accumulator clipped-by-row"),
]


def problems(seed):
    for dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "adafactor", dtype, shape, kind)
        grad = inputs(*shape)
        past = (
            grad * inputs.gain(*shape, scale=0.7)
        ) ** 2  # smaller, so that the update is clipped
        args = [inputs.normal(*shape, scale=0.05), grad, past.mean(1), past.mean(0)]
        yield problem(inputs, args, adafactor, kernel, faults)
