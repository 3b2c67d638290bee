"""What PyTorch's GPU libraries do by default, simulated; and which contract a device gets."""

from types import SimpleNamespace

import pytest
import torch
from scoring.instructions import BY_NAME, F16, operands

from closecall import judge
from closecall._program.settings import observed_precision, settings_kept

GPU = {torch.device("cuda")}


def pretend(monkeypatch, hip=None, **properties):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**properties)
    )
    monkeypatch.setattr(torch.version, "hip", hip)


@pytest.mark.parametrize(
    ("capability", "contract"),
    [
        ((6, 0), "cuda"),
        ((7, 0), "cuda+volta"),
        ((7, 5), "cuda+turing"),
        ((8, 6), "cuda+ampere"),
        ((8, 9), "cuda+ada"),
        ((9, 0), "cuda+hopper"),
        ((12, 0), "cuda+blackwell"),
    ],
)
def test_an_nvidia_gpu_by_its_capability(monkeypatch, capability, contract):
    pretend(monkeypatch, major=capability[0], minor=capability[1])
    assert str(observed_precision(GPU)) == contract


@pytest.mark.parametrize(
    ("name", "contract"),
    [("gfx90a:sramecc+:xnack-", "cuda+cdna2"), ("gfx942", "cuda+cdna3"), ("gfx1100", "cuda")],
)
def test_an_amd_gpu_is_not_taken_for_hopper(monkeypatch, name, contract):
    pretend(monkeypatch, hip="6.4", major=9, minor=0, gcnArchName=name)
    assert str(observed_precision(GPU)) == contract


def test_allow_fp16_accumulation_reaches_only_float16_products():
    with settings_kept():
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        contract = observed_precision(GPU)
    for kind in ("normal", "positive"):
        a, b = operands(kind, F16, 1024)
        output = BY_NAME["ampere-float16"].with_float16_sum(a, b)
        assert judge(output, torch.mm, (a, b), precision=contract)
    total = sum(a.T[1:], a.T[0])
    assert judge(total, lambda a: a.sum(1), a, precision=contract).kind == "precision-loss"


def tf32(x):
    return (x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


def test_cudnn_runs_a_recurrent_layer_in_tf32():
    layer, x = torch.nn.RNN(32, 32, bias=False).requires_grad_(False), torch.randn(3, 16, 32)
    states = [torch.zeros(16, 32)]
    for step in x:
        new = tf32(step) @ tf32(layer.weight_ih_l0).T
        states.append((new + tf32(states[-1]) @ tf32(layer.weight_hh_l0).T).tanh())
    output = torch.stack(states[1:])
    assert judge(output, lambda x: layer(x)[0], x, precision="cuda")
    assert judge(output, lambda x: layer(x)[0], x).cause == "tf32"


def test_mi200_takes_float16_gradients_through_bfloat16():
    def gradient(x, weight, grad):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x @ weight, x, grad)[0]

    _, weight, grad = args = tuple(torch.randn(3, 48, 48).half())
    output = (grad.bfloat16().float() @ weight.bfloat16().float().T).half()
    assert judge(output, gradient, args, precision="cuda+cdna2")
    assert judge(output, gradient, args, precision="cuda+cdna3").cause == "bfloat16"
    assert not judge(output, torch.mm, (grad, weight.T), precision="cuda+cdna2")


def doubling_scan(x, block=32):
    """Hillis and Steele's, which is not the scan that closecall replays."""
    parts = [torch.zeros_like(x[:, :1])]
    for part in x.split(block, 1):
        for level in range(block.bit_length() - 1):
            part = part + torch.nn.functional.pad(part, (2**level, 0))[:, :block]
        parts.append(part + parts[-1][:, -1:])
    return torch.cat(parts[1:], 1)


def serial_scan(x):
    rows = [x[0]]
    for row in x[1:]:
        rows.append(rows[-1] + row)
    return torch.stack(rows)


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
@pytest.mark.parametrize(("scan", "dim"), [(doubling_scan, 1), (serial_scan, 0)])
def test_a_scan_in_16_bits(draw, scan, dim):
    x = draw(128, 512, generator=torch.Generator().manual_seed(0)).half()
    verdict = judge(scan, lambda x: x.cumsum(dim), x)
    assert (verdict.kind, verdict.cause) == ("precision-loss", "float16"), verdict
    assert "precision='cuda'" in str(verdict)
    assert judge(scan, lambda x: x.cumsum(dim), x, precision="cuda")
    assert judge(scan(x) - x, lambda x: x.cumsum(dim), x, precision="cuda").kind == "bug"


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_a_cast_that_saturates_is_no_bug(dtype):
    largest = torch.finfo(dtype).max
    x = torch.linspace(-2, 2, 256) * largest
    saturated = x.clamp(-largest, largest).to(dtype)
    verdict = judge(saturated, lambda x: x.to(dtype), x)
    assert verdict.kind == "ill-posed" and "saturated" in verdict.summary, verdict
    assert judge((saturated.float() / 2).to(dtype), lambda x: x.to(dtype), x).kind == "bug"
