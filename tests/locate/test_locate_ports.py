"""Ports with other names, fused or reordered weights, and a cache that is filled token by token."""

import copy

import pytest
import torch
import torch.nn.functional as F
from small_models import blamed, changed, forward, hook
from torch import nn

import closecall

WIDTH = 8


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, hidden, positions):
        mixed = self.gate(hidden).sigmoid() * self.value(hidden)
        return self.out((mixed * positions[:, None].cos()).cumsum(0))


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.mixer, self.head = Mixer(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.mixer(hidden=self.before(x), positions=torch.arange(len(x)))
        return self.head(self.after(x))


class FusedMixer(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.both, self.act = nn.Linear(WIDTH, 2 * WIDTH), nn.Sigmoid()
        for name in ("weight", "bias"):
            parts = [getattr(each, name).data for each in (mixer.gate, mixer.value)]
            getattr(self.both, name).data = torch.cat(parts)
        self.project = copy.deepcopy(mixer.out)
        self.register_buffer("cache", torch.zeros(6, WIDTH))

    def forward(self, positions, x, slots):
        gate, value = self.both(x).chunk(2, -1)
        self.cache[slots] = self.act(gate) * value * positions[:, None].cos()
        return self.project(self.cache.cumsum(0)[slots])


class Port(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.last, self.first = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.scan, self.logits = FusedMixer(original.mixer), copy.deepcopy(original.head)

    def forward(self, x, start=0, shift=0):
        slots = torch.arange(start, start + len(x))
        positions = slots + shift
        return self.logits(self.last(x + self.scan(positions, self.first(x), slots)))


@pytest.fixture
def models():
    original = Original()
    return Port(original), original, torch.randn(6, WIDTH)


def decode(port, x, shift=0):
    return torch.cat([port(x[:4]), port(x[4:5], 4, shift), port(x[5:], 5, shift)])


def test_modules_pair_up_by_their_weights_and_equal_ones_in_order(models):
    verdict = closecall.locate(*models)
    assert verdict, verdict
    paired = [each["module"] for each in verdict.evidence["layers"]]
    assert paired == ["", "first", "scan", "scan.project", "last", "logits"]
    assert not models[0].scan.cache.any() and not models[0].scan.cache.requires_grad


@pytest.mark.parametrize(
    ("name", "plant", "op"),
    [
        ("last", lambda norm: setattr(norm, "eps", 1e-3), "native_layer_norm"),
        ("scan.act", lambda _: nn.Hardsigmoid(), "hardsigmoid"),
        ("scan.project", hook(lambda y: y * 1.01), "mul"),
    ],
)
def test_a_fault_is_named_as_the_port_names_it(models, name, plant, op):
    port, original, x = models
    verdict = closecall.locate(changed(port, name, plant), original, x)
    assert (blamed(verdict), verdict.where.op) == ([name], op)


def test_a_module_with_the_same_weights_and_another_job_is_not_blamed(models):
    class Halved(Port):
        def forward(self, x):
            slots = torch.arange(len(x))
            return self.logits(self.last(x + 2 * self.scan(slots, self.first(x), slots)))

    _, original, x = models
    port = changed(Halved(original), "scan", hook(lambda y: y / 2))
    assert closecall.locate(port, original, x)
    port.last.eps = 1e-2
    assert blamed(closecall.locate(port, original, x)) == ["last"]


def test_weights_in_another_order_are_not_blamed_for_a_fault_beside_them():
    original = nn.Sequential(nn.Linear(8, 16, bias=False), nn.GELU(), nn.Linear(16, 8, bias=False))
    port, x = copy.deepcopy(original), torch.randn(4, 8)
    port[0].weight.data, port[2].weight.data = port[0].weight.flip(0), port[2].weight.flip(1)
    assert closecall.locate(port, original, x)
    verdict = closecall.locate(changed(port, "1", lambda _: nn.SiLU()), original, x)
    assert verdict.kind == "bug" and verdict.cause != "weights"
    assert not {"0", "2"} & set(blamed(verdict))


def test_weights_that_only_the_reference_ties_are_no_fault_of_the_backward():
    port = nn.Sequential(nn.Embedding(8, 8), nn.Tanh(), nn.Linear(8, 8, bias=False))
    original = copy.deepcopy(port)
    port[2].weight.data, original[2].weight = port[0].weight.data.clone(), original[0].weight
    assert closecall.locate(port, original, torch.arange(5))


def test_decoded_tokens_are_joined_and_each_module_is_judged_alone(models):
    port, original, x = models
    assert closecall.locate(lambda x: decode(port, x), original, x)
    wrong = changed(port, "logits", forward(lambda m, x: F.linear(x, m.weight, m.bias * len(x))))
    assert blamed(closecall.locate(lambda x: decode(wrong, x), original, x)) == ["logits"]


def test_a_wrong_position_of_decoded_tokens_is_in_the_span(models):
    port, original, x = models
    verdict = closecall.locate(lambda x: decode(port, x, shift=1), original, x)
    assert (blamed(verdict), verdict.where.op) == (["scan"], None)
    assert "add" in [each["op"] for each in verdict.evidence["span"]["setup"]]


def test_a_residual_that_is_added_later_is_not_blamed_for_a_fault_after_it():
    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return x + self.linear(x)

    def deferred(step, x, residual):
        residual = x + residual
        return step.linear(residual), residual

    def chained(steps, x):
        pair = x, torch.zeros_like(x)
        for step in steps:
            pair = step(*pair)
        return pair[0] + pair[1]

    original = nn.Sequential(Step(), Step(), Step())
    port = changed(original, "2.linear", hook(lambda y: y * 1.5))
    for step in port:
        forward(deferred)(step)
    forward(chained)(port)
    assert blamed(closecall.locate(port, original, torch.randn(4, WIDTH))) == ["2.linear"]
