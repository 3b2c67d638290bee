"""Small random models, and ways to spoil them."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


class Cache:
    def __init__(self):
        self.keys = []


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.scale = nn.Linear(width, 3 * width), width**-0.5

    def forward(self, x, cache=None):
        q, k, v = self.qkv(x).chunk(3, -1)
        if cache is not None:
            cache.keys.append(k)
        return (q @ k.mT * self.scale).softmax(-1) @ v, None


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.act = nn.GELU()

    def forward(self, x, cache=None):
        x = x + self.attention(self.norm(x), cache=cache)[0]
        return x + self.down(self.act(self.up(x)))


class Model(nn.Module):
    def __init__(self, layers=2, width=16):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))

    def forward(self, x, cache=None):
        cache = cache or Cache()
        for block in self.blocks:
            x = block(x, cache)
        return {"hidden": x, "cache": cache}


class Residual(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
        self.second = nn.Conv2d(width, width, 3, padding=1)
        self.before, self.relu = nn.ReLU(), nn.ReLU(inplace=True)
        self.first[1].running_var.uniform_(0.1, 0.3)

    def forward(self, x):
        x = x * 2
        y = self.second(self.relu(self.first(self.before(x))))
        y += x
        return self.relu(y)


def changed(model, name, plant):
    """A copy, in which `plant` has changed or replaced one submodule."""
    twin = copy.deepcopy(model)
    if isinstance(new := plant(twin.get_submodule(name)), nn.Module):
        twin.set_submodule(name, new)
    return twin


def forward(function):
    return lambda module: setattr(module, "forward", partial(function, module))


def hook(function):
    return lambda module: module.register_forward_hook(lambda _, args, y: function(y))


def gelu_with_backward(slope):
    class Gelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return F.gelu(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * slope(*ctx.saved_tensors)

    return forward(lambda _, x: Gelu.apply(x))


def gelu_slope(x):
    return 0.5 * (1 + torch.erf(x * 0.5**0.5)) + x * torch.exp(-x * x / 2) / (2 * torch.pi) ** 0.5


def numpy_linear(factor):
    def linear(module, x):
        weight, bias = (each.detach().numpy() for each in (module.weight, module.bias))
        return torch.from_numpy(x.detach().numpy() @ weight.T * factor + bias)

    return forward(linear)


def blamed(verdict):
    return [each["where"]["module"] for each in verdict.evidence["culprits"]]
