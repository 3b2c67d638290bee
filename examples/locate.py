"""A bfloat16 port's output is off by 0.4%. Rounding does that too. Is there a bug?

There are two, and neither stands out there: a near-twin activation, and a wrong backward.
"""

import copy

import torch
from torch import nn

import closecall


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.act = nn.GELU()

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class FusedNorm(nn.LayerNorm):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True).detach()
        return centred * (variance + self.eps).rsqrt() * self.weight + self.bias


torch.manual_seed(0)
reference = nn.Sequential(*(Block(64) for _ in range(6))).bfloat16()
port = copy.deepcopy(reference)
port[4].act = QuickGelu()
port[1].norm = FusedNorm(64).bfloat16()
x = torch.randn(16, 64).bfloat16()

if __name__ == "__main__":
    print(closecall.locate(port, reference, x))
