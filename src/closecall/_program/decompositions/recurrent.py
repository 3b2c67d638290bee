"""Recurrent layers and cells, which accelerators run as one op each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .registry import register_decomposition

# Cited: cudnnRNNMode_t, and miopenRNNMode_t, which has the same order.
_LAYERS: list[Callable[..., Any]] = [torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru]
# Sizes that the weights show, copies of the weights, and what only the backward kernel reads.
_REDUNDANT = "weight_buf hidden_size proj_size dropout_state output reserve"


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


# The cells and their workspaces are as in ATen/native/cuda/RNN.cu.


@register_decomposition("_thnn_fused_lstm_cell")
def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(_biased(input_gates + hidden_gates, input_bias), hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


@register_decomposition("_thnn_fused_lstm_cell_backward_impl", ignores="has_bias")
def lstm_cell_backward(
    grad_hy: Tensor | None, grad_cy: Tensor | None, cx: Tensor, cy: Tensor, workspace: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    i, f, g, o = workspace.chunk(4, 1)
    grad_hy, squashed = torch.zeros_like(cy) if grad_hy is None else grad_hy, cy.tanh()
    cell = _biased(grad_hy * o * (1 - squashed**2), grad_cy)
    parts = [
        cell * g * (1 - i) * i,
        cell * cx * (1 - f) * f,
        cell * i * (1 - g**2),
        grad_hy * squashed * (1 - o) * o,
    ]
    gates = torch.cat(parts, 1)
    return gates, cell * f, gates.sum(0)


@register_decomposition("_thnn_fused_gru_cell")
def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    input_r, input_z, input_n = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hidden_n], 1)


@register_decomposition("_thnn_fused_gru_cell_backward", ignores="has_bias")
def gru_cell_backward(grad_hy: Tensor, workspace: Tensor) -> tuple[Tensor, ...]:
    r, z, n, hx, hidden_n = workspace.chunk(5, 1)
    grad_n = grad_hy * (1 - z) * (1 - n**2)
    shared = grad_n * hidden_n * (1 - r) * r, grad_hy * (hx - n) * (1 - z) * z
    inputs, hidden = torch.cat([*shared, grad_n], 1), torch.cat([*shared, grad_n * r], 1)
    return inputs, hidden, grad_hy * z, inputs.sum(0), hidden.sum(0)


def _gradients(
    function: Callable[..., Sequence[Tensor]], inputs: list[Tensor], grads: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        results = function(*(each.requires_grad_() for each in inputs))
    pairs = [(y, grad) for y, grad in zip(results, grads, strict=False) if grad is not None]
    outputs, given = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, given, materialize_grads=True)


@register_decomposition(
    "_cudnn_rnn", "miopen_rnn", "_cudnn_rnn_backward", "miopen_rnn_backward", ignores=_REDUNDANT
)
def layers(
    op: str,
    x: Tensor,
    weight: list[Tensor],
    weight_stride0: int,
    hx: Tensor,
    cx: Tensor | None,
    mode: int,
    num_layers: int,
    batch_first: bool,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_sizes: list[int],
    grad: Tensor | None = None,
    grad_hy: Tensor | None = None,
    grad_cy: Tensor | None = None,
) -> Any:
    """On the meta device, PyTorch's own layers run step by step."""
    if dropout and train:
        raise NotImplementedError
    has_biases = weight_stride0 >= 4  # the tensors of one layer: two weights, and a projection
    options = has_biases, num_layers, 0.0, False, bidirectional
    states = [hx] if cx is None else [hx, cx]

    def run(x: Tensor, *rest: Tensor) -> Any:
        state, weights = rest[0] if cx is None else rest[:2], rest[len(states) :]
        if batch_sizes:
            return _LAYERS[mode](
                x, torch.tensor(batch_sizes, device="cpu"), state, weights, *options
            )
        return _LAYERS[mode](x, state, weights, *options, batch_first)

    if not op.endswith("backward"):
        return run(x, *states, *weight)
    grad_x, *rest = _gradients(run, [x, *states, *weight], (grad, grad_hy, grad_cy))
    return grad_x, rest[0], None if cx is None else rest[1], rest[len(states) :]


@register_decomposition(
    "_lstm_mps", "lstm_mps_backward", ignores="z_state cell_state_fwd layersOutputs"
)
def lstm_layers(
    op: str,
    x: Tensor,
    hx: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    grad_y: Tensor | None = None,
    grad_hy: Tensor | None = None,
    grad_cy: Tensor | None = None,
) -> Any:
    return layers(
        op,
        x,
        params,
        4 if has_biases else 2,
        hx[0],
        hx[1],
        _LAYERS.index(torch.lstm),
        num_layers,
        batch_first,
        dropout,
        train,
        bidirectional,
        [],
        grad_y,
        grad_hy,
        grad_cy,
    )
