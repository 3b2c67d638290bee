"""An LSTM over a short sequence, and one step of a GRU."""

import torch
from kernel_cases.common import Inputs, problem
from kernel_cases.machine import BF16, F16, F32, F64

from .parts import sigmoid, tanh

STEPS = 6


def lstm(xs, h, c, w_input, w_hidden, bias):
    states = []
    for x in xs:
        i, f, g, o = (x @ w_input + h @ w_hidden + bias).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        states.append(h)
    return torch.stack(states), c


def builtin_lstm(xs, h, c, w_input, w_hidden, bias):
    layer = torch.nn.LSTM(len(w_input), len(w_hidden), device="meta", dtype=xs.dtype)
    weights = {
        "weight_ih_l0": w_input.T.contiguous(),
        "weight_hh_l0": w_hidden.T.contiguous(),
        "bias_ih_l0": bias,
        "bias_hh_l0": torch.zeros_like(bias),
    }
    states, (_, c) = torch.func.functional_call(layer, weights, (xs, (h[None], c[None])))
    return states, c[0]


def lstm_kernel(m, xs, h, c, w_input, w_hidden, bias):
    states = []
    for projected in m.store(m.matmul(xs, w_input)):
        gates = m.store(projected + m.store(m.matmul(m.narrow(h), w_hidden)))
        i, f, g, o = m.store(gates + bias).chunk(4, -1)
        if m.has("gates-swapped"):
            i, f = f, i
        c = m.spill(m.store(sigmoid(m, f) * c) + m.store(sigmoid(m, i) * tanh(m, g)))
        if m.has("cell-clipped"):
            c = c.clamp(-2, 2)
        h = sigmoid(m, o) * tanh(m, c)
        states.append(h)
    return torch.stack(states), c


def gru(x, h, w_input, w_hidden, b_input, b_hidden):
    return torch.gru_cell(x, h, w_input.T, w_hidden.T, b_input, b_hidden)


def gru_kernel(m, x, h, w_input, w_hidden, b_input, b_hidden):
    x_r, x_z, x_n = m.spill(m.matmul(x, w_input) + b_input).chunk(3, -1)
    h_r, h_z, h_n = m.spill(m.matmul(h, w_hidden) + b_hidden).chunk(3, -1)
    reset, keep = sigmoid(m, m.store(x_r + h_r)), sigmoid(m, m.store(x_z + h_z))
    recalled = m.store(reset * h_n)
    if m.has("bias-outside-reset"):
        recalled = recalled + (1 - reset) * b_hidden.chunk(3)[2]
    new = tanh(m, m.store(x_n + recalled))
    if m.order in ("serial", "split"):
        return m.store(m.store(1 - keep) * new) + m.store(keep * h)
    return new + m.store(keep * m.store(h - new))


# Shapes are (batch, input size, hidden size).
TABLE = [
    (lstm, F32, (16, 40, 32), "undeclared-tf32 gates-swapped float16-intermediate"),
    (builtin_lstm, F32, (16, 24, 48), "cell-clipped bfloat16-operands"),
    (builtin_lstm, F64, (16, 24, 32), "float32-intermediate cell-clipped"),
    (lstm, BF16, (16, 40, 32), "gates-swapped dropped-tail"),
    (gru, F32, (32, 72, 48), "bias-outside-reset undeclared-tf32 one-wrong-element"),
    (gru, F16, (32, 72, 48), "bias-outside-reset bfloat16-intermediate"),
]


def problems(seed):
    forms = {"builtin": builtin_lstm, "written-out": lstm}
    for reference, dtype, shape, faults in TABLE:
        family, gates = ("gru_cell", 3) if reference is gru else ("lstm", 4)
        inputs = Inputs(seed, family, dtype, shape)
        batch, size, hidden = shape
        h, bias = inputs(batch, hidden).tanh(), inputs(gates * hidden, scale=0.2)
        weights = [inputs.weight(fan_in, gates * hidden) for fan_in in (size, hidden)]
        if reference is gru:
            args = [inputs(batch, size), h, *weights, bias, inputs(gates * hidden, scale=0.2)]
            yield problem(inputs, args, gru, gru_kernel, faults)
        else:
            args = [inputs(STEPS, batch, size), h, inputs(batch, hidden), *weights, bias]
            others = {name: f for name, f in forms.items() if f is not reference}
            yield problem(inputs, args, reference, lstm_kernel, faults, correct=others)
