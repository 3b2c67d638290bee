"""Layers, losses and optimizers written in PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn


class Decoder(nn.Module):
    def __init__(self, width=48, cache_dtype=None):
        super().__init__()
        self.embed = nn.Embedding(100, width)
        self.positions = nn.Embedding(32, width)
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, 100)
        self.cache_dtype = cache_dtype

    def forward(self, tokens, cache=None, start=0):
        x = self.embed(tokens) + self.positions(torch.arange(tokens.shape[1]) + start)
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        if cache is not None:
            cache.append(torch.stack([k, v]).to(self.cache_dtype or k.dtype))
            k, v = torch.cat(cache, 2).to(q.dtype)
        return self.head(x + F.scaled_dot_product_attention(q, k, v, is_causal=cache is None))

    def decode(self, tokens):
        cache = []
        return torch.cat([self(t, cache, i) for i, t in enumerate(tokens.split(1, 1))], 1)

    def decode_ring(self, tokens, slots):
        cache = []
        return torch.cat([self(t, cache, i % slots) for i, t in enumerate(tokens.split(1, 1))], 1)


def grouped_attention(q, k, v):
    copies = q.shape[1] // k.shape[1]
    k, v = k.repeat(1, copies, 1, 1), v.repeat(1, copies, 1, 1)
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def split_attention(q, k, v, parts):
    outs, totals = [], []
    for keys, values in zip(k.chunk(parts, -2), v.chunk(parts, -2), strict=True):
        scores = q @ keys.mT * q.shape[-1] ** -0.5
        totals.append(scores.logsumexp(-1, keepdim=True))
        outs.append(scores.softmax(-1) @ values)
    return (torch.stack(totals).softmax(0) * torch.stack(outs)).sum(0)


def rotary_table(length, width):
    frequencies = 10000 ** (-torch.arange(0, width, 2) / width)
    return torch.outer(torch.arange(length).float(), frequencies.half().float()).cos()


class Experts(nn.Module):
    def __init__(self, width=32, count=4):
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.weight = nn.Parameter(torch.randn(count, width, width))

    def route(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        return weights / weights.sum(-1, keepdim=True), chosen

    def dense(self, x):
        weights, chosen = self.route(x)
        gates = x.new_zeros(len(x), len(self.weight)).scatter(1, chosen, weights)
        return torch.einsum("te,ti,eio->to", gates, x, self.weight)

    def forward(self, x, capacity=None):
        weights, chosen = self.route(x)
        out = torch.zeros_like(x)
        for expert, matrix in enumerate(self.weight):
            rows, slots = (found[:capacity] for found in torch.where(chosen == expert))
            out.index_add_(0, rows, x[rows] @ matrix * weights[rows, slots, None])
        return out


def unrolled_lstm(lstm, x):
    h = c = x.new_zeros(x.shape[1], lstm.hidden_size)
    outs = []
    for step in x @ lstm.weight_ih_l0.T + lstm.bias_ih_l0 + lstm.bias_hh_l0:
        i, f, g, o = (step + h @ lstm.weight_hh_l0.T).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        outs.append(h)
    return torch.stack(outs), (h[None], c[None])


def gru_step(cell, x, h):
    xr, xz, xn = F.linear(x, cell.weight_ih, cell.bias_ih).chunk(3, -1)
    hr, hz, hn = F.linear(h, cell.weight_hh).chunk(3, -1)
    br, bz, bn = cell.bias_hh.chunk(3)
    reset, update = (xr + hr + br).sigmoid(), (xz + hz + bz).sigmoid()
    return torch.lerp((xn + reset * hn + bn).tanh(), h, update)


def chunked_linear_loss(x, weight, target, chunks):
    pairs = zip(x.chunk(chunks), target.chunk(chunks), strict=True)
    return sum(F.cross_entropy(a @ weight.T, b, reduction="sum") for a, b in pairs) / len(x)


def smoothed_loss(logits, target, smoothing):
    logs = logits.log_softmax(-1)
    hit = logs.gather(1, target[:, None])[:, 0]
    rest = (logs.sum(-1) - hit) / (logits.shape[1] - 1)
    return -((1 - smoothing) * hit + smoothing * rest).mean()


def distillation_loss(student, teacher):
    targets = teacher.softmax(-1).bfloat16().float()
    return -(targets * student.log_softmax(-1)).sum(-1)


def log_cosh(x):
    return torch.log((x.exp() + (-x).exp()) / 2)


class FusedAdamW(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay=0.01, state_dtype=None, decay_last=False):
        super().__init__(params, {"lr": lr, "decay": weight_decay})
        self.state_dtype, self.decay_last, self.steps = state_dtype, decay_last, 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        (group,) = self.param_groups
        keep = 1 - group["lr"] * group["decay"]
        for p in group["params"]:
            m, v = (s.to(p.dtype) for s in self.state[p].get("moments", [torch.zeros_like(p)] * 2))
            m, v = 0.9 * m + 0.1 * p.grad, 0.999 * v + 0.001 * p.grad**2
            self.state[p]["moments"] = [s.to(self.state_dtype or p.dtype) for s in (m, v)]
            size = (v / (1 - 0.999**self.steps)).sqrt() + 1e-8
            update = group["lr"] * (m / (1 - 0.9**self.steps)) / size
            p.copy_((p - update) * keep if self.decay_last else p * keep - update)


def all_reduce_mean(shards):
    return sum(shard.bfloat16().float() for shard in shards) / len(shards)


def fft_convolve(x, kernel, size):
    spectrum = torch.fft.rfft(x, size) * torch.fft.rfft(kernel, size)
    return torch.fft.irfft(spectrum, size)[..., : x.shape[-1]]


def upsample_twice(x):
    return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)


class Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x / x.norm(dim=-1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        length = x.norm(dim=-1, keepdim=True)
        return (grad - x * (grad * x).sum(-1, keepdim=True) / length**2) / length


class NormalizeCached(Normalize):
    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        length = x.detach().norm(dim=-1, keepdim=True)
        return (grad - x * (grad * x).sum(-1, keepdim=True) / length**2) / length


class SoftCap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cap):
        ctx.save_for_backward(torch.tanh(x / cap))
        return cap * torch.tanh(x / cap)

    @staticmethod
    def backward(ctx, grad):
        (squashed,) = ctx.saved_tensors
        return grad * (1 - squashed.abs() ** 3), None


class CompressedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x.half(), weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x.to(grad.dtype)


def upcast_rms_norm(x):
    wide = x.to(torch.float32)
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def quick_geglu(gate, up):
    return gate * torch.sigmoid(1.702 * gate) * up


def clip_gradients(grads, limit):
    total = torch.stack([grad.norm() for grad in grads[:-1]]).norm()
    for grad in grads:
        grad.mul_((limit / total).clamp(max=1))


class SpectralGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        ctx.save_for_backward(gate)
        return x * gate

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None
