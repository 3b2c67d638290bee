"""Locate on a device on which one chosen kernel is 1% high. It prints JSON."""

import json

import torch
import toy_device
from torch import nn

import closecall

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Sigmoid())
found = {}
for faulty in ("none", "tanh", "sigmoid_backward"):
    toy_device.FACTORS = {faulty: 1.01}
    verdict = closecall.locate("toy", model, torch.randn(4, 8))
    assert verdict.evidence["gradients_compared"] and bool(verdict) == (faulty == "none"), verdict
    culprits = verdict.evidence["culprits"]
    found[faulty] = [[c["where"]["module"], c["where"]["op"], c["pass"]] for c in culprits]
print(json.dumps(found))
