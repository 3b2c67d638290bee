"""sum, mean and var over the last dimension."""

from .common import Inputs, problem, with_numpy, with_threads
from .machine import BF16, F16, F32, F64


def sum_kernel(m, x):
    if m.has("one-term-twice"):
        return m.sum(x)[..., 0] + x[..., x.shape[-1] // 2]
    return m.sum(m.spill(x))[..., 0]


def mean_kernel(m, x):
    n = x.shape[-1]
    if m.has("divides-by-padded-length"):
        n += -n % 64
    return m.store(m.sum(m.spill(x)))[..., 0] * m.constant(1 / n)


def var_kernel(m, x):
    n = x.shape[-1]
    variance = m.spill(m.moments(x)[1][..., 0])
    return variance if m.has("n-for-n-minus-1") else variance * (n / (n - 1))


@with_numpy
def strided_sum(x):
    """Along any axis but the innermost in memory, numpy adds float16 in float16."""
    return x.copy(order="F").sum(-1)


OPS = {
    "sum": (lambda x: x.sum(-1), sum_kernel, lambda x: x.sum(-1)),
    "mean": (lambda x: x.mean(-1), mean_kernel, lambda x: x.mean(-1)),
    "var": (lambda x: x.var(-1), var_kernel, lambda x: x.var(-1, ddof=1)),
}

TABLE = [
    ("sum", F32, (16, 65536), "positive",
     "dropped-tail one-term-twice float16-intermediate"),
    ("sum", F32, (65536,), "normal",
     "dropped-tail bfloat16-intermediate"),
    ("sum", F32, (256, 8), "rows",
     "float16-intermediate one-wrong-element"),
    ("sum", F32, (64, 1000), "minute",
     "all-zero dropped-tail"),
    ("sum", F64, (32, 4099), "heavy",
     "float32-accumulator dropped-tail"),
    ("sum", BF16, (64, 4100), "normal",
     "bfloat16-accumulator dropped-tail one-term-twice"),
    ("sum", F16, (96, 1024), "normal",
     "one-term-twice"),
    ("mean", F16, (48, 8200), "positive",
     "float16-accumulator divides-by-padded-length"),
    ("mean", F64, (64, 777), "offset",
     "float32-constant float32-intermediate"),
    ("var", F32, (32, 4096), "offset",
     "n-for-n-minus-1 float16-intermediate"),
    ("var", BF16, (128, 24), "rows",
     "n-for-n-minus-1 one-wrong-element"),
]  # fmt: skip


def problems(seed):
    for op, dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, op, dtype, shape, kind)
        reference, kernel, in_numpy = OPS[op]
        correct = {"numpy": with_numpy(in_numpy), "threads": with_threads(2, reference)}
        lossy = {"numpy-strided": strided_sum} if (op, dtype) == ("sum", F16) else {}
        args = [inputs(*shape)]
        yield problem(inputs, args, reference, kernel, faults, correct=correct, lossy=lossy)
