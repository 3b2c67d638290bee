"""Every public function on the host device. test_host_device.py runs these."""

import copy
import random
import subprocess
import sys

import numpy as np
import pytest
import stand_ins
import torch
import torch.nn.functional as F
from host_device import DEVICE, HAS_FLOAT64, faulty
from torch import nn

import closecall

WIDEST = torch.float64 if HAS_FLOAT64 else torch.float32


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def split_matmul(a, b):
    return sum(x @ y for x, y in zip(a.split(64, 1), b.split(64), strict=True))


def short_matmul(a, b):
    return a[:, :-1] @ b[:-1]


def test_the_device_is_as_strict_as_a_real_one():
    x = randn(3)
    assert type(x) is torch.Tensor and x.untyped_storage().device == DEVICE
    for mistake in (x.numpy, lambda: x + torch.ones(3), *[x.double] * (not HAS_FLOAT64)):
        with pytest.raises((TypeError, RuntimeError)):
            mistake()


@pytest.mark.parametrize("dtype", [WIDEST, torch.bfloat16], ids=str)
def test_judge(dtype):
    args = randn(8, 256, dtype=dtype), randn(256, 8, dtype=dtype)
    assert closecall.judge(split_matmul, torch.mm, args, precision="cuda").kind == "rounding"
    verdict = closecall.judge(short_matmul, torch.mm, args)
    assert verdict.kind == "bug" and verdict.confidence == "firm", verdict


def test_with_the_device_as_the_default():
    def reference(x):
        return (x + torch.arange(x.shape[1])).softmax(1)

    with DEVICE:
        x = torch.randn(4, 16)
        assert closecall.judge(reference, reference, x).kind == "rounding"
        assert closecall.judge(reference(x) * 1.001, reference, x).kind == "bug"
        assert closecall.verify(reference, reference, x, trials=8).kind == "rounding"
        assert closecall.compare(reference(x), reference(x)).kind == "rounding"
        assert closecall.tolerance(reference, x).rtol < 1e-4
        model = nn.Sequential(nn.Linear(16, 4), nn.Tanh())
        assert closecall.locate(copy.deepcopy(model), model, x).kind == "rounding"
        assert closecall.judge_gradients(reference, x.requires_grad_()).kind == "rounding"


def test_a_reference_that_writes_in_place_leaves_its_arguments_as_they_were():
    x, held = randn(4, 8), randn(8)
    before = x.cpu(), held.cpu()

    def reference(x):
        x[1:].mul_(held.add_(1))
        return x.T.sin()

    assert closecall.judge(reference, reference, x).kind == "rounding"
    torch.testing.assert_close((x.cpu(), held.cpu()), before, rtol=0, atol=0)


def test_tolerance_compare_and_assert_matches():
    args = randn(8, 256), randn(256, 8)
    found = closecall.tolerance(torch.mm, args)
    actual, expected = split_matmul(*args), torch.mm(*args)
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=found.rtol, atol=found.atol)
    assert closecall.compare(actual, expected).kind == "rounding"
    assert closecall.compare(actual.T, expected).kind == "bug"
    with pytest.raises(AssertionError, match="closecall: bug"):
        closecall.assert_matches(short_matmul, torch.mm, args)


def test_verify():
    def whole_tiles(x):
        return x[:, : max(x.shape[1] // 16 * 16, 1)].sum(1)

    def reference(x):
        return x.sum(1)

    x = randn(4, 32)
    assert closecall.verify(lambda x: x.flip(1).sum(1), reference, x, trials=12).kind == "rounding"
    verdict = closecall.verify(whole_tiles, reference, x, trials=30)
    (smallest,), _ = verdict.counterexample
    assert verdict.kind == "bug" and smallest.device == DEVICE and smallest.shape[1] % 16


def test_a_saved_case_runs_without_the_device(tmp_path):
    verdict = closecall.judge(short_matmul, torch.mm, (randn(8, 64), randn(64, 8)), save=tmp_path)
    run = subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True, text=True)
    assert (verdict.kind, run.returncode, run.stderr) == ("bug", 1, "")


def test_a_wrong_gradient_says_whether_the_cpu_shares_it():
    def device_only(x):
        if x.device != DEVICE:
            raise RuntimeError("no CPU kernel")
        return x.sigmoid()

    x = randn(6, dtype=WIDEST).requires_grad_()
    functions = torch.sin, torch.sigmoid, lambda x: x * x.detach(), device_only
    with faulty("sigmoid_backward", 2):
        verdicts = [closecall.judge_gradients(each, x) for each in functions]
    found = [(each.kind, each.evidence.get("cpu_shares")) for each in verdicts]
    assert found == [("rounding", None), ("bug", False), ("bug", True), ("bug", None)]
    assert "does not run on the CPU" in str(verdicts[-1])


@pytest.mark.parametrize(
    ("op", "culprits"),
    [
        ("cosh", []),
        ("tanh", [("1", "tanh", "forward")]),
        ("sigmoid_backward", [("4", "sigmoid_backward", "backward")]),
    ],
)
def test_locate(op, culprits):
    model = nn.Sequential(
        nn.Conv1d(2, 2, 3), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 8), nn.Sigmoid()
    )
    with faulty(op):
        verdict = closecall.locate(DEVICE.type, model, torch.randn(4, 2, 10))
    assert verdict.evidence["gradients_compared"] and bool(verdict) == (not culprits), verdict
    found = verdict.evidence["culprits"]
    assert [(c["where"]["module"], c["where"]["op"], c["pass"]) for c in found] == culprits


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_and_its_gradients(kind):
    layer, x = kind(4, 5, bidirectional=True), torch.randn(3, 2, 4)
    port = copy.deepcopy(layer).to(DEVICE)

    def run(layer, x):
        out = layer(x)[0]
        return out, *torch.autograd.grad(out.sin().sum(), [*layer.parameters()])

    on_cpu = run(layer, x)
    assert closecall.judge(on_cpu, lambda x: run(port, x), x.to(DEVICE)).kind == "rounding"
    wrong = [*on_cpu[:-1], on_cpu[-1] * 1.01]
    assert closecall.judge(wrong, lambda x: run(port, x), x.to(DEVICE)).kind == "bug"


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("linear", lambda x: F.linear(x, x.cos())),
        ("max_pool2d", lambda x: F.max_pool2d(x[None], 2)),
        ("_fused_rms_norm", lambda x: F.rms_norm(x, [8])),
    ],
)
def test_a_devices_own_kernel_for_a_composite_op_is_run_and_is_not_the_truth(op, function):
    if not stand_ins.exists(op):
        pytest.skip(f"this PyTorch has no {op}")
    x = randn(8, 8)
    with faulty(op):
        assert closecall.judge(function, function, x).kind == "bug"
        verdict = closecall.judge(function(x.cpu()), function, x)
    assert verdict.kind == "rounding" and verdict.evidence["reference_error"] > 0.005


def noisy(x):
    return F.dropout(x, 0.5).sin() + torch.rand_like(x) + random.random() * 0 + np.random.rand() * 0


class Noisy(nn.Module):
    def forward(self, x):
        return noisy(x)


CALLS = {
    "judge": lambda x: closecall.judge(noisy, noisy, x),
    "tolerance": lambda x: closecall.tolerance(noisy, x),
    "verify": lambda x: closecall.verify(noisy, noisy, x, trials=4),
    "judge_gradients": lambda x: closecall.judge_gradients(noisy, x.requires_grad_()),
    "locate": lambda x: closecall.locate(Noisy(), Noisy(), x),
}


@pytest.mark.parametrize("name", CALLS)
def test_generators_are_left_as_they_were_found(name):
    def states():
        ours = torch.host.get_rng_state().tolist(), torch.get_rng_state().tolist()
        return *ours, random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    x = randn(4, 8)
    before = states()
    CALLS[name](x)
    assert states() == before


def test_a_kernel_and_its_reference_draw_the_same_numbers_on_the_device():
    assert closecall.judge(noisy, noisy, randn(4, 8)).kind == "rounding"
