"""The backward of weight normalisation: the gradients of the direction and of the gain."""

from kernel_cases.common import Inputs, gradients, problem
from kernel_cases.machine import BF16, F16, F32, F64
from more_kernel_cases.parts import dot


def weight_norm(direction, gain):
    return direction * (gain / direction.norm(dim=(1, 2)))[:, None, None]


def kernel(m, grad, direction, gain):
    shape, grad, direction = grad.shape, grad.flatten(1), direction.flatten(1)
    squares = m.sum(direction.square())
    if m.has("accumulator-not-cleared"):
        squares[32:] += squares[:-32].clone()
    inverse = m.store(m.rsqrt(squares + (1e-6 if m.has("eps-added") else 0.0)))
    unit = m.spill(direction * inverse)
    along = dot(m, grad, unit)
    across = grad - m.store(m.store(along) * (direction if m.has("norm-power") else unit))
    if m.has("projection-skips-tail"):
        whole = grad.shape[-1] // 32 * 32
        across[:, whole:] = grad[:, whole:]
    gain = gain.abs() if m.has("gain-sign-lost") else gain
    return (m.store(across) * m.store(gain[:, None] * inverse)).view(shape), along[:, 0]


TABLE = [
    (F32, (45, 30, 7), "rows", "eps-added bfloat16-intermediate accumulator-not-cleared"),
    (F64, (33, 17, 3), "normal", "float32-accumulator dropped-tail"),
    (F16, (24, 129, 3), "normal", "dropped-tail bfloat16-accumulator"),
    (BF16, (40, 50, 5), "heavy", "norm-power gain-sign-lost projection-skips-tail"),
]


def problems(seed):
    reference = gradients(weight_norm, (0, 1))
    for dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, "weight_norm_backward", dtype, shape, kind)
        direction = inputs(shape[0], shape[1] * shape[2], scale=0.06).view(shape)
        args = [inputs.normal(*shape), direction, inputs.normal(shape[0], scale=0.5) + 0.75]
        yield problem(inputs, args, reference, kernel, faults)
