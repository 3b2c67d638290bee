import copy

import host_ops
import modeling
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing._internal.common_utils import TestCase


def train(model, optimizer, batches):
    for x in batches:
        optimizer.zero_grad()
        (model(x) - x[:, :8]).square().mean().backward()
        optimizer.step()
    return dict(model.named_parameters())


@pytest.mark.parametrize(
    "options",
    [{}, {"decay_last": True}, {"state_dtype": torch.bfloat16}],
    ids=["plain", "decay_last", "small_state"],
)
def test_adamw(options):
    model, batches = nn.Linear(24, 8), torch.randn(5, 16, 24)
    twin = copy.deepcopy(model)
    got = train(model, modeling.FusedAdamW(model.parameters(), 0.02, 0.1, **options), batches)
    want = train(twin, torch.optim.AdamW(twin.parameters(), 0.02, weight_decay=0.1), batches)
    torch.testing.assert_close(got, want, rtol=1e-8, atol=1e-9)


def test_clip_gradients():
    model = nn.Linear(256, 16)
    model(torch.randn(8, 256)).square().sum().backward()
    grads = [p.grad.clone() for p in model.parameters()]
    modeling.clip_gradients(grads, 1.0)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for got, p in zip(grads, model.parameters(), strict=True):
        torch.testing.assert_close(got, p.grad)


def test_all_reduce():
    shards = [torch.randn(40, 40) for _ in range(4)]
    torch.testing.assert_close(modeling.all_reduce_mean(shards), torch.stack(shards).mean(0))


def test_cross_entropy_kernel(vocabulary_logits):
    logits, target = vocabulary_logits
    want = F.cross_entropy(logits, target, reduction="none")
    assert (host_ops.cross_entropy(logits, target) - want).abs().max() < 1e-7


def test_loss_against_float64(vocabulary_logits):
    logits, target = vocabulary_logits
    want = F.cross_entropy(logits.double(), target).item()
    assert F.cross_entropy(logits, target).item() == pytest.approx(want, abs=1e-10)


def test_label_smoothing(vocabulary_logits):
    logits, target = vocabulary_logits
    logits, target = logits[:, :50], logits[:, :50].argmax(-1)
    want = F.cross_entropy(logits, target, label_smoothing=0.1).item()
    torch.testing.assert_close(
        modeling.smoothed_loss(logits, target, 0.1).item(), want, rtol=1e-4, atol=0
    )


def test_distillation(vocabulary_logits):
    teacher, _ = vocabulary_logits
    student = torch.randn_like(teacher)
    want = F.cross_entropy(student, teacher.softmax(-1), reduction="none")
    torch.testing.assert_close(modeling.distillation_loss(student, teacher), want)


def test_log_cosh_near_zero():
    x = 0.003 * torch.randn(512)
    want = torch.log1p(2 * torch.sinh(x / 2) ** 2)
    torch.testing.assert_close(modeling.log_cosh(x), want, rtol=1e-4, atol=0)


def test_fused_linear_loss_gradient():
    x, target = torch.randn(64, 32).bfloat16(), torch.randint(200, (64,))
    first = (0.2 * torch.randn(200, 32)).bfloat16().requires_grad_()
    second = first.detach().clone().requires_grad_()
    modeling.chunked_linear_loss(x, first, target, 4).backward()
    F.cross_entropy(x @ second.T, target).backward()
    torch.testing.assert_close(first.grad, second.grad, rtol=1e-3, atol=1e-6)


def test_compressed_activations():
    x, grad = torch.randn(64, 32), torch.randn(64, 16)
    weight = torch.randn(16, 32, requires_grad=True)
    got = torch.autograd.grad(modeling.CompressedLinear.apply(x, weight), weight, grad)
    torch.testing.assert_close(got, torch.autograd.grad(F.linear(x, weight), weight, grad))


def test_normalize_gradcheck_float32():
    assert gradcheck(modeling.Normalize.apply, torch.randn(3, 6, requires_grad=True))


def test_normalize_second_order():
    assert gradgradcheck(modeling.Normalize.apply, torch.randn(3, 6).double().requires_grad_())


def test_cached_normalize_second_order():
    x = torch.randn(3, 6).double().requires_grad_()
    assert gradgradcheck(modeling.NormalizeCached.apply, x)


def test_soft_cap_gradcheck():
    x = torch.randn(12, dtype=torch.float64, requires_grad=True)
    gradcheck(lambda t: modeling.SoftCap.apply(t, 15.0), (x,))


def test_rms_norm_gradcheck():
    gradcheck(modeling.upcast_rms_norm, torch.randn(3, 8, dtype=torch.float64, requires_grad=True))


class TestRecurrent(TestCase):
    def test_lstm(self):
        lstm, x = nn.LSTM(16, 24), torch.randn(12, 3, 16)
        self.assertEqual(modeling.unrolled_lstm(lstm, x), lstm(x), atol=1e-8, rtol=1e-8)

    def test_gru_cell(self):
        cell, x, h = (
            nn.GRUCell(64, 128).half(),
            torch.randn(4, 64).half(),
            torch.randn(4, 128).half(),
        )
        self.assertEqual(modeling.gru_step(cell, x, h), cell(x, h), atol=5e-3, rtol=5e-3)
