"""A GPU's own kernels: cuBLAS, cuDNN, attention and Triton. `make test-gpu` runs these.

With TEST_DEVICE=cpu the same code runs on the CPU's kernels, on stand-ins for the ops that it lacks
and in Triton's interpreter. That keeps the tests working, and shows nothing about a GPU.
"""

import copy
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import stand_ins
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import closecall

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.fixture(autouse=True)
def same_start():
    torch.manual_seed(0)
    with nullcontext() if ON_GPU else stand_ins.on_the_cpu(**stand_ins.KERNELS):
        yield


def needs(*capability):
    if ON_GPU and (torch.version.hip or torch.cuda.get_device_capability() < capability):
        pytest.skip("needs an NVIDIA GPU of compute capability {}.{}".format(*capability))


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def check(function, *args, precision="auto"):
    """The device's own result is right, and is wrong once a tenth of it is lost."""
    verdict = closecall.judge(function, function, args, precision=precision)
    assert verdict.kind == "rounding", verdict

    def damaged(*args):
        first, *rest = function(*args)
        return first * 0.9, *rest

    verdict = closecall.judge(damaged, function, args, precision=precision)
    assert verdict.kind == "bug", verdict


def with_gradients(function):
    def both(*args):
        args = [each.detach().requires_grad_() for each in args]
        out = function(*args)
        return out, *torch.autograd.grad(out, args, out.detach().cos())

    return both


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("depth", [64, 4096])
@pytest.mark.parametrize("is_positive", [False, True])
def test_cublas(dtype, depth, is_positive):
    args = [randn(*shape, dtype=dtype) for shape in ((64,), (32, depth), (depth, 64))]
    check(lambda *args: [torch.addmm(*args)], *(x.abs() if is_positive else x for x in args))


def test_tf32_is_named_unless_its_flag_is_followed(request):
    needs(8, 0)
    if ON_GPU:
        torch.set_float32_matmul_precision("high")
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    args = randn(256, 1024), randn(1024, 256)
    operands = args if ON_GPU else [(x.view(torch.int32) & -(2**13)).view(x.dtype) for x in args]
    actual = torch.mm(*operands)
    verdict = closecall.judge(actual, torch.mm, args)
    assert (verdict.kind, verdict.cause) == ("precision-loss", "tf32"), verdict
    assert closecall.judge(actual, torch.mm, args, precision="auto" if ON_GPU else "tf32")


@pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="needs PyTorch 2.10")
@pytest.mark.parametrize("is_fast", [False, True])
def test_float8(is_fast):
    needs(8, 9)
    a, b = (randn(64, 512, dtype=torch.float8_e4m3fn) for _ in range(2))

    def product(a, b, *scales):
        return [torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=is_fast)]

    check(product, a, b, randn().exp(), randn().exp())
    check(product, a, b, randn(64, 1).exp(), randn(1, 64).exp())


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="needs PyTorch 2.10")
def test_groups():
    needs(9, 0)
    offs = torch.tensor([16, 48, 64], dtype=torch.int32, device=DEVICE)
    args = randn(64, 128, dtype=torch.bfloat16), randn(3, 32, 128, dtype=torch.bfloat16)
    check(lambda x, experts: [F.grouped_mm(x, experts.mT, offs=offs)], *args)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_cudnn_convolution(dtype):
    args = [randn(*shape, dtype=dtype) for shape in ((4, 16, 12, 12), (16, 16, 3, 3), (16,))]
    check(with_gradients(lambda *args: F.conv2d(*args, padding=1)), *args)


def test_cudnn_batch_norm_and_grid_sampler():
    x, grid = randn(4, 8, 12, 12), randn(4, 5, 5, 2).tanh()
    norm = with_gradients(lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True))
    check(norm, x, randn(8), randn(8))
    check(with_gradients(lambda x: F.grid_sample(x, grid, align_corners=True)), x)


def test_cudnn_ctc_loss():
    labels, lengths = torch.randint(1, 6, (10,), dtype=torch.int32), ([12, 12], [4, 6])
    loss = with_gradients(lambda x: F.ctc_loss(x.log_softmax(2), labels, *lengths, reduction="sum"))
    check(loss, randn(12, 2, 6))


@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])
def test_a_recurrent_layer(kind):
    layer, x = kind(16, 16, num_layers=2), torch.randn(5, 4, 16)
    port = copy.deepcopy(layer).to(DEVICE)
    actual = with_gradients(lambda x: port(x)[0])(x.to(DEVICE))
    for model, given in ((layer, x), (port, x.to(DEVICE))):
        reference = with_gradients(lambda x, model=model: model(x)[0])
        verdict = closecall.judge(actual, reference, given, precision="auto")
        assert verdict.kind == "rounding", verdict


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("FLASH_ATTENTION", torch.bfloat16),
        ("EFFICIENT_ATTENTION", torch.float32),
        ("EFFICIENT_ATTENTION", torch.float16),
        ("CUDNN_ATTENTION", torch.float16),
    ],
    ids=str,
)
def test_attention(backend, dtype, is_causal):
    needs(8, 0)

    def attention(q, k, v):
        with sdpa_kernel(getattr(SDPBackend, backend if ON_GPU else "FLASH_ATTENTION")):
            return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    check(with_gradients(attention), *randn(3, 2, 2, 128, 64, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_causal_mask_in_the_lower_right(dtype):
    """On a GPU that is the efficient kernel for float32, and flash attention for float16."""

    def attention(q, k, v):
        return [F.scaled_dot_product_attention(q, k, v, mask)]

    mask = causal_lower_right(24, 80)
    check(attention, randn(1, 2, 24, 64, dtype=dtype), *randn(2, 1, 2, 80, 64, dtype=dtype))


def test_packed_sequences_with_a_window():
    needs(8, 0)
    ends = torch.tensor([0, 20, 64], dtype=torch.int32, device=DEVICE)

    def attention(q, k, v):
        options = ends, ends, 44, 44, 0.0, True, False
        return torch.ops.aten._flash_attention_forward(q, k, v, *options, window_size_left=7)[0]

    check(with_gradients(attention), *randn(3, 64, 2, 64, dtype=torch.float16))


def python(*words, cwd):
    environment = os.environ | {"TRITON_INTERPRET": str(int(not ON_GPU)), "TEST_DEVICE": DEVICE}
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_triton_kernels_and_graphs_under_the_plugin(tmp_path):
    pytest.importorskip("triton")
    suite = Path(__file__).with_name("gpu_failures.py")
    run = python("pytest", "-pno:cacheprovider", "--closecall-json=found.json", suite, cwd=tmp_path)
    failures = json.loads((tmp_path / "found.json").read_text())["failures"]
    found = {each["test"].partition("::test_")[2]: each["kind"] for each in failures}
    assert found == {name: name.partition("_")[0] for name in found}, run.stdout
    assert len(found) == suite.read_text().count("def test_")


def test_a_sweep(tmp_path):
    words = "--device", DEVICE, "--ops", "addmm,softmax,cumsum", "--dtypes", "float32,float16"
    run = python("closecall", "sweep", *words, "--samples", "3", "--json", cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    assert len(json.loads(run.stdout)["passed"]) >= 18
