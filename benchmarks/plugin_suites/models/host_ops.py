"""Kernels that do their arithmetic outside PyTorch."""

import io

import numba
import numpy as np
import torch


def _array(tensor):
    return tensor.detach().float().numpy()


def _softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _attend(q, k, v, visible):
    scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    return _softmax(np.where(visible, scores, np.float32("-inf"))) @ v


@torch.library.custom_op("hostops::causal_attention", mutates_args=())
def causal_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    visible = np.tri(q.shape[-2], dtype=bool)
    return torch.from_numpy(_attend(_array(q), _array(k), _array(v), visible)).to(q.dtype)


@torch.library.custom_op("hostops::window_attention", mutates_args=())
def window_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, size: int) -> torch.Tensor:
    n = q.shape[-2]
    visible = np.tri(n, dtype=bool) & ~np.tri(n, k=-size - 1, dtype=bool)
    return torch.from_numpy(_attend(_array(q), _array(k), _array(v), visible)).to(q.dtype)


def paged_decode(q, key_pages, value_pages, table, length, whole_pages=False):
    width = q.shape[-1]
    keys, values = (_array(p)[table.numpy()].reshape(-1, width) for p in (key_pages, value_pages))
    visible = np.arange(len(keys)) < (len(keys) if whole_pages else length)
    return torch.from_numpy(_attend(_array(q), keys, values, visible)).to(q.dtype)


@torch.library.custom_op("hostops::scaled_mm", mutates_args=("out",))
def scaled_mm(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale: float) -> None:
    out.copy_(torch.from_numpy(_array(a) @ _array(b) * scale))


def tiled_mm(a, b, tile=32):
    x, y = _array(a), _array(b)
    out = np.zeros((len(x), y.shape[1]), np.float32)
    for start in range(0, len(y) - tile + 1, tile):
        out += x[:, start : start + tile] @ y[start : start + tile]
    return torch.from_numpy(out).to(a.dtype)


def streaming_mm(a, b):
    x, y = _array(a), _array(b)
    out = np.zeros((len(x), y.shape[1]), np.float16)
    for k in range(len(y)):
        out = (out + np.outer(x[:, k], y[k])).astype(np.float16)
    return torch.from_numpy(out)


def int4_linear(x, codes, scales, group):
    inputs, out = _array(x), 0
    for g in range(scales.shape[1]):
        part = slice(g * group, (g + 1) * group)
        levels = codes.numpy()[:, part].astype(np.float32) - 8
        out = out + inputs[:, part] @ levels.T * _array(scales)[:, g]
    return torch.from_numpy(out).to(x.dtype)


def fake_quantize(x, scale):
    return torch.from_numpy(np.clip(np.trunc(_array(x) / scale + 0.5), -128, 127) * scale)


def cross_entropy(logits, target):
    x = _array(logits)
    top = x.max(-1)
    total = np.exp(x - top[:, None]).cumsum(-1)[:, -1]
    return torch.from_numpy(np.log(total) + top - x[np.arange(len(x)), target.numpy()])


def group_norm(x, groups, eps):
    grouped = _array(x).reshape(len(x), groups, -1)
    centred = grouped - grouped.mean(-1, keepdims=True)
    out = centred / (grouped.std(-1, keepdims=True) + eps)
    return torch.from_numpy(out.reshape(x.shape)).to(x.dtype)


def dft(x):
    n = x.shape[-1]
    angles = -2j * np.pi * (np.outer(np.arange(n), np.arange(n // 2 + 1)) % n) / n
    return x @ np.exp(angles).astype(np.complex64)


def pairwise_distances(x):
    points = x.numpy().astype(np.float32)
    squares = ((points[:, None] - points[None]) ** 2).sum(-1)
    return torch.from_numpy(np.sqrt(squares).astype(np.float64))


@numba.njit
def selective_scan(decay, x):
    out = np.empty_like(x)
    for row in range(x.shape[0]):
        state = np.float32(0)
        for t in range(x.shape[1]):
            state = decay[row, t] * state + x[row, t]
            out[row, t] = state
    return out


@numba.njit
def segment_sum(values, index, out):
    for i in range(len(index) - 1, -1, -1):
        for j in range(values.shape[1]):
            out[index[i], j] += values[i, j]


def embedding_backward(grad, index, rows):
    out = np.zeros((rows, grad.shape[1]), np.float32)
    out[index.numpy()] += _array(grad)
    return torch.from_numpy(out).to(grad.dtype)


@numba.njit
def box_iou(a, b):
    out = np.empty((len(a), len(b)), np.float32)
    for i in range(len(a)):
        for j in range(len(b)):
            w = max(min(a[i, 2], b[j, 2]) - max(a[i, 0], b[j, 0]) + 1, 0)
            h = max(min(a[i, 3], b[j, 3]) - max(a[i, 1], b[j, 1]) + 1, 0)
            first = (a[i, 2] - a[i, 0] + 1) * (a[i, 3] - a[i, 1] + 1)
            second = (b[j, 2] - b[j, 0] + 1) * (b[j, 3] - b[j, 1] + 1)
            out[i, j] = w * h / (first + second - w * h)
    return out


def run_onnx(model, x, edit=None):
    """Export a model, let `edit` rewrite its graph, and run it in ONNX Runtime."""
    import onnx
    import onnxruntime

    file = io.BytesIO()
    torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)
    proto = onnx.load_from_string(file.getvalue())
    if edit:
        edit(proto.graph)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return session.run(None, {"x": x.numpy()})[0]


def compress_weights(graph):
    from onnx import numpy_helper

    for weight in graph.initializer:
        values = numpy_helper.to_array(weight).astype(np.float16).astype(np.float32)
        weight.CopyFrom(numpy_helper.from_array(values, weight.name))


def strip_slopes(graph):
    for node in graph.node:
        if node.op_type == "LeakyRelu":
            del node.attribute[:]


def padded_mean_pool(x, multiple=8):
    padded = np.pad(_array(x), [(0, 0), (0, -x.shape[1] % multiple)])
    return torch.from_numpy(padded.mean(1)).to(x.dtype)
