"""matmul, and addmm with its alpha and beta."""

import torch

from .common import Inputs, problem, with_numpy, with_threads
from .machine import BF16, F16, F32, F64

ALPHA, BETA = 0.6, 0.2


def matmul_kernel(m, a, b):
    if m.has("tile-transposed"):
        b = b.clone()
        b[:8, :8] = b[:8, :8].T.clone()
    out = m.matmul(a, b)
    if m.has("one-tile-misses-a-step"):
        out[:16, -16:] -= a[:16, :16] @ b[:16, -16:]
    return out


def addmm(c, a, b):
    return torch.addmm(c, a, b, beta=BETA, alpha=ALPHA)


def addmm_kernel(m, c, a, b):
    product = m.store(m.matmul(a, b))
    if m.has("float32-epilogue"):
        product, c = product.float(), c.float()
    beta = 1.0 if m.has("beta-ignored") else m.constant(BETA)
    return m.store(m.constant(ALPHA) * product) + m.store(beta * c)


# Shapes are (rows, depth, columns).
MATMUL = [
    (F32, (64, 520, 48), "normal", None,
     "undeclared-tf32 dropped-tail tile-transposed"),
    (F32, (16, 8192, 16), "positive", None,
     "undeclared-tf32 dropped-tail bfloat16-operands"),
    (F32, (96, 128, 64), "rows", None,
     "undeclared-tf32 one-wrong-element last-row-unwritten"),
    (F32, (64, 1028, 64), "normal", "tf32",
     "bfloat16-operands dropped-tail one-wrong-element"),
    (F32, (48, 256, 48), "positive", "tf32",
     "dropped-tail one-tile-misses-a-step"),
    (F16, (48, 2048, 48), "normal", None,
     "float16-accumulator one-tile-misses-a-step bfloat16-operands"),
    (BF16, (32, 4100, 32), "positive", None,
     "bfloat16-accumulator dropped-tail one-wrong-element"),
    (BF16, (65, 264, 33), "heavy", None,
     "bfloat16-accumulator last-column-unwritten tile-transposed"),
]  # fmt: skip
ADDMM = [
    (F64, (5, 10, 8), "wide", None,
     "float32-epilogue float32-constant beta-ignored"),
    (F64, (48, 512, 40), "normal", None,
     "float32-epilogue float32-accumulator dropped-tail"),
    (F16, (64, 96, 64), "rows", None,
     "beta-ignored float16-accumulator"),
]  # fmt: skip


def problems(seed):
    for op, table in (("matmul", MATMUL), ("addmm", ADDMM)):
        for dtype, shape, kind, precision, faults in table:
            inputs = Inputs(seed, op, dtype, shape, kind, precision)
            rows, depth, columns = shape
            args = [inputs(rows, depth), inputs(depth, columns)]
            if op == "matmul":
                reference, kernel = torch.matmul, matmul_kernel
                correct = {"numpy": with_numpy(lambda a, b: a @ b)}
            else:
                reference, kernel = addmm, addmm_kernel
                args.insert(0, inputs(rows, columns))
                correct = {"numpy": with_numpy(lambda c, a, b: BETA * c + ALPHA * (a @ b))}
            correct["threads"] = with_threads(2, reference)
            yield problem(
                inputs,
                args,
                reference,
                kernel,
                faults,
                correct=correct,
                precision=precision,
            )
