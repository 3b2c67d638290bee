"""Kernels for ops that only GPUs have, in PyTorch's public ops and with the GPU kernels' shapes.

They share no code with closecall's replays, so each checks the other's reading of the source.
"""

import math
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F

aten = torch.ops.aten
KERNELS = {}


def kernel(*names):
    def register(function):
        KERNELS.update(dict.fromkeys(names, function))
        return function

    return register


def exists(name):
    return torch._C._dispatch_has_kernel(f"aten::{name}")


@contextmanager
def on_the_cpu(**kernels):
    """Like PyTorch's own CPU build, they then have nothing to offer for float64."""

    def call(name, function, *args, **kwargs):
        if any(getattr(each, "dtype", None) == torch.float64 for each in args):
            raise NotImplementedError("no such kernel on the CPU")
        op = torch._library.utils.lookup_op(f"aten::{name}")
        named = {each.name: each.default_value for each in op._schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        named["x"] = named.pop("self", named.pop("input", None))
        with torch.no_grad():
            return function(**named)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, function in kernels.items():
            if exists(name):
                library.impl(name, partial(call, name, function), "CPU")
        yield


def gradients(function, inputs, grads):
    """From within a kernel, where autograd is switched off."""
    with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False):  # noqa: SIM117
        with torch.enable_grad():
            inputs = [each.detach().requires_grad_() for each in inputs]
            results = function(*inputs)
            results = [results] if isinstance(results, torch.Tensor) else results
            total = sum(
                (y * g).sum() for y, g in zip(results, grads, strict=False) if g is not None
            )
            return torch.autograd.grad(total, inputs, materialize_grads=True)


def seeds(count=2):
    return [torch.tensor(7 + each) for each in range(count)]


# Attention


def visible(rows, columns, shift, before=math.inf, after=math.inf):
    distance = torch.arange(columns) - (torch.arange(rows)[:, None] + shift)
    return (distance >= -before) & (distance <= after)


def attend(q, k, v, mask, scale=None, bias=None, unseen=0.0):
    """With the heads first. It gives the log-sums too."""
    k, v = (each.float().repeat_interleave(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    scores = q.float() @ k.mT * (scale or q.shape[-1] ** -0.5) + (0 if bias is None else bias)
    is_seen = mask.any(-1, True)
    scores = scores.masked_fill(~mask & is_seen, -math.inf)
    total = scores.logsumexp(-1).masked_fill(~is_seen[:, 0], unseen)
    return (scores.softmax(-1) * is_seen @ v).to(q.dtype), total


def each_sequence(one, q, k, v, ends_q, ends_k, used=None, pages=None):
    """With the positions first."""
    if ends_q is None:
        out, total = one(*(each.transpose(-3, -2) for each in (q, k, v)))
        return out.transpose(-3, -2), total
    outs, totals = [], []
    for i, (start, stop) in enumerate(pairwise(ends_q.tolist())):
        if pages is None:
            keys = [each[..., ends_k[i] : ends_k[i + 1], :, :] for each in (k, v)]
        else:
            keys = [torch.cat([each[page] for page in pages[i]]) for each in (k, v)]
        keys = keys if used is None else [each[: used[i]] for each in keys]
        out, total = each_sequence(one, q[..., start:stop, :, :], *keys, None, None)
        outs.append(out)
        totals.append(total)
    return torch.cat(outs, -3), torch.cat(totals, -1)


@kernel("_flash_attention_forward")
def flash(query, key, value, cum_seq_q, cum_seq_k, is_causal, scale, **rest):
    sides = (rest.get(f"window_size_{side}") for side in ("left", "right"))
    before, after = (math.inf if each in (None, -1) else each for each in sides)

    def one(q, k, v):
        rows, columns = q.shape[-2], k.shape[-2]
        mask = visible(rows, columns, columns - rows, before, 0 if is_causal else after)
        return attend(q, k, v, mask, scale, unseen=math.inf)

    cache = rest.get("seqused_k"), rest.get("block_table")
    out, total = each_sequence(one, query, key, value, cum_seq_q, cum_seq_k, *cache)
    return out, total, *seeds(), query.new_empty(0)


@kernel("_flash_attention_forward_no_dropout_inplace")
def flash_in_place(out, **arguments):
    result, total, *_ = flash(**arguments)
    out.copy_(result)
    return total


@kernel("_scaled_dot_product_flash_attention")
def sdpa_flash(query, key, value, is_causal, scale, **_):
    tensors = (each.transpose(1, 2) for each in (query, key, value))
    out, total, *rest = flash(*tensors, None, None, is_causal, scale)
    return out.transpose(1, 2), total, *seeds(), query.shape[2], key.shape[2], *rest


@kernel("_scaled_dot_product_flash_attention.quantized")
def float8_flash(query, key, value, q_descale, k_descale, v_descale, scale, **_):
    """FlashAttention-3 rounds the weights to float8 too."""
    heads = query.shape[1]
    q, k, v = (
        x.float().repeat_interleave(heads // x.shape[1], 1)
        * descale.repeat_interleave(heads // descale.shape[1], 1)[..., None, None]
        for x, descale in ((query, q_descale), (key, k_descale), (value, v_descale))
    )
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    weights = (scores - scores.amax(-1, True)).exp() * 256
    out = weights.to(query.dtype).float() @ v / weights.sum(-1, True)
    sizes = q.shape[2], k.shape[2]
    return out.bfloat16(), scores.logsumexp(-1), *seeds(), *sizes, *seeds(), q.new_empty(0)


@kernel("_efficient_attention_forward")
def efficient(query, key, value, bias, cu_seqlens_q, cu_seqlens_k, custom_mask_type, scale, **rest):
    def one(q, k, v):
        rows, columns = q.shape[-2], k.shape[-2]
        shift = columns - rows if custom_mask_type == 2 else 0
        before = (rest.get("window_size") or math.inf) - 1
        mask = visible(rows, columns, shift, before, 0 if custom_mask_type else math.inf)
        return attend(q, k, v, mask, scale, bias)

    out, total = each_sequence(one, query, key, value, cu_seqlens_q, cu_seqlens_k)
    total = F.pad(total, (0, -total.shape[-1] % 32), value=math.inf)
    return out, total, *seeds(), query.shape[1], key.shape[1]


@kernel("_scaled_dot_product_efficient_attention")
def sdpa_efficient(query, key, value, attn_bias, is_causal, scale, **_):
    tensors = (each.transpose(1, 2) for each in (query, key, value))
    out, total, *_ = efficient(*tensors, attn_bias, None, None, int(is_causal), scale)
    return out.transpose(1, 2), total, *seeds()


@kernel("_scaled_dot_product_cudnn_attention", "_cudnn_attention_forward")
def cudnn_attention(query, key, value, attn_bias, is_causal, scale, **rest):
    def one(q, k, v):
        mask = visible(q.shape[-2], k.shape[-2], 0, after=0 if is_causal else math.inf)
        return attend(q, k, v, mask, scale, attn_bias)

    if (ends := rest.get("cum_seq_q")) is None:
        out, total = one(query, key, value)
    else:
        out, total = each_sequence(one, query, key, value, ends, rest["cum_seq_k"])
    sizes = query.shape[2], key.shape[2]
    return out, total[..., None], *seeds(), *sizes, *seeds(), query.new_empty(0)


def backward_of(forward, *more):
    def backward(query, key, value, **rest):
        grad = rest.get("grad_out", rest.get("grad_out_"))
        grads = gradients(partial(forward, **rest), (query, key, value), [grad])
        return *grads, *more

    return backward


KERNELS |= {
    "_flash_attention_backward": backward_of(flash),
    "_scaled_dot_product_flash_attention_backward": backward_of(sdpa_flash),
    "_efficient_attention_backward": backward_of(efficient, None),
    "_scaled_dot_product_efficient_attention_backward": backward_of(sdpa_efficient, None),
    "_cudnn_attention_backward": backward_of(cudnn_attention),
}

# Recurrent cells and layers


@kernel("_thnn_fused_lstm_cell")
def lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None, **_):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    width = cx.shape[1]
    saved = gates.sigmoid()
    saved[:, 2 * width : 3 * width] = gates[:, 2 * width : 3 * width].tanh()
    i, f, g, o = saved.split(width, 1)
    return o * (f * cx + i * g).tanh(), f * cx + i * g, saved


@kernel("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(grad_hy, grad_cy, cx, cy, workspace, has_bias, **_):
    """PyTorch's own formula, on the gates that give this workspace."""
    i, f, g, o = workspace.double().chunk(4, 1)
    gates = torch.cat([i.logit(), f.logit(), g.atanh(), o.logit()], 1).to(cx.dtype)
    given = grad_hy, grad_cy, gates, torch.zeros_like(gates), None, None, cx, cy
    grad_gates, _, grad_cx, *_ = aten._thnn_differentiable_lstm_cell_backward(*given)
    return grad_gates, grad_cx, grad_gates.sum(0) if has_bias else None


@kernel("_thnn_fused_gru_cell")
def gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None, **_):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    width = hx.shape[1]
    both, last = (input_gates + hidden_gates)[:, :-width].sigmoid(), hidden_gates[:, -width:]
    new = (input_gates[:, -width:] + both[:, :width] * last).tanh()
    return new.lerp(hx, both[:, width:]), torch.cat([both, new, hx, last], 1)


@kernel("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad_hy, workspace, has_bias, **_):
    r, z, n, hx, last = workspace.double().chunk(5, 1)
    new, old = (
        torch.cat([r.logit(), z.logit(), n.atanh() - r * last], 1),
        F.pad(last, (2 * r.shape[1], 0)),
    )
    given = (each.to(grad_hy.dtype) for each in (new, old, hx))
    new, old, grad_hx, *_ = aten._thnn_differentiable_gru_cell_backward(grad_hy, *given, None, None)
    return new, old, grad_hx, *(each.sum(0) if has_bias else None for each in (new, old))


def run_layers(x, hx, cx, *weight, mode, weight_stride0, batch_sizes, batch_first, **rest):
    function = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[mode]
    options = weight_stride0 > 3, rest["num_layers"], 0.0, False, rest["bidirectional"]
    state = (hx, cx) if mode == 2 else hx
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        if batch_sizes:
            return function(x, torch.tensor(batch_sizes), state, weight, *options)
        return function(x, state, weight, *options, batch_first)


@kernel("_cudnn_rnn", "miopen_rnn")
def rnn(x, hx, cx, weight, **rest):
    out, hy, *cy = run_layers(x, hx, cx, *weight, **rest)
    flat = torch.cat([each.flatten() for each in weight])
    return out, hy, *(cy or [x.new_empty(0)]), torch.ones(9, dtype=torch.uint8), flat


@kernel("_cudnn_rnn_backward", "miopen_rnn_backward")
def rnn_backward(x, hx, cx, weight, grad_output, grad_hy, grad_cy, **rest):
    inputs = x, hx, hx if cx is None else cx, *weight
    grads = gradients(partial(run_layers, **rest), inputs, (grad_output, grad_hy, grad_cy))
    return *grads[:2], None if cx is None else grads[2], list(grads[3:])


def mps_layers(has_biases, **rest):
    stride = 4 if has_biases else 2
    return partial(run_layers, mode=2, weight_stride0=stride, batch_sizes=[], **rest)


@kernel("_lstm_mps")
def lstm_mps(x, hx, params, **rest):
    return *mps_layers(**rest)(x, *hx, *params), x.clone(), x.clone(), x.clone()


@kernel("lstm_mps_backward")
def lstm_mps_backward(x, hx, params, grad_y, grad_hy, grad_cy, **rest):
    grads = gradients(mps_layers(**rest), (x, *hx, *params), (grad_y, grad_hy, grad_cy))
    return grads[0], list(grads[1:3]), list(grads[3:])


# cuDNN, MIOpen and MPS


@kernel(
    "cudnn_convolution", "miopen_convolution", "miopen_depthwise_convolution", "_mps_convolution"
)
def convolution(x, weight, stride, padding, dilation, groups, bias=None, **_):
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


@kernel("cudnn_convolution_transpose", "miopen_convolution_transpose", "_mps_convolution_transpose")
def transposed(x, weight, stride, padding, output_padding, dilation, groups, bias=None, **_):
    return F.conv_transpose2d(x, weight, bias, stride, padding, output_padding, groups, dilation)


@kernel("mps_convolution_transpose_backward")
def transposed_backward(x, weight, grad_output, **rest):
    return gradients(partial(transposed, **rest), (x, weight), [grad_output])


@kernel("cudnn_convolution_relu", "cudnn_convolution_add_relu", "miopen_convolution_add_relu")
def rectified(z=0, alpha=1, **rest):
    return F.relu(convolution(**rest) + alpha * z)


@kernel("cudnn_grid_sampler")
def grid_sampler(x, grid):
    return F.grid_sample(x, grid, align_corners=True)


@kernel("cudnn_grid_sampler_backward")
def grid_sampler_backward(x, grid, grad_output):
    return gradients(grid_sampler, (x, grid), [grad_output])


@kernel("cudnn_affine_grid_generator")
def affine_grid(theta, N, C, H, W, **_):
    return F.affine_grid(theta, [N, C, H, W], align_corners=True)


@kernel("cudnn_affine_grid_generator_backward")
def affine_grid_backward(grad, **sizes):
    return gradients(partial(affine_grid, **sizes), [torch.ones(len(grad), 2, 3)], [grad])[0]


@kernel("_cudnn_ctc_loss", "_cudnn_ctc_loss.Tensor", "miopen_ctc_loss")
def ctc_loss(log_probs, targets, input_lengths, target_lengths, **_):
    def loss(x):
        return F.ctc_loss(
            x.log_softmax(2), targets, input_lengths, target_lengths, reduction="none"
        )

    return loss(log_probs), *gradients(loss, [log_probs], [1])


@kernel("max_pool2d_backward")
def max_pool_backward(grad_output, x, **window):
    return gradients(partial(F.max_pool2d, **window), [x], [grad_output])[0]


@kernel("linear_backward")
def linear_backward(x, grad_output, weight, **_):
    return gradients(F.linear, (x, weight, weight[:, 0]), [grad_output])
