"""Twin models, cast models, typed values and buffers. Each name starts with its kind."""

import numpy as np
import pytest
import torch
import under_test as k
from torch import nn
from torch.testing import assert_close

EXACTLY = {"rtol": 0, "atol": 0}
POINTS = torch.tensor([0.2, 0.7, 1.3, 1.9, 2.4, 3.0])
SINES = [0.1987, 0.6442, 0.9636, 0.9463, 0.6755, 0.1411]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Net(nn.Sequential):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)


def net(activation, dtype=torch.float32, seed=1):
    torch.manual_seed(seed)
    return Net(nn.Embedding(9, 16), nn.Linear(16, 32), activation, nn.Linear(32, 8)).to(dtype)


def run_in_half(model, ids):
    return model.half()(ids).float()


IDS = torch.arange(9)


def test_bug_twins_with_another_activation():
    assert_close(net(nn.Tanh())(IDS), net(nn.Hardtanh())(IDS))


def test_ill_posed_two_seeds():
    assert_close(net(nn.Tanh(), seed=2)(IDS), net(nn.Tanh())(IDS))


def test_rounding_model_cast_by_the_test():
    model = net(nn.Tanh())
    expected = model(IDS)
    assert_close(model.to(torch.bfloat16)(IDS).float(), expected)


def test_rounding_twin_built_in_half():
    assert_close(net(nn.Tanh(), torch.float16)(IDS).float(), net(nn.Tanh())(IDS))


def test_precision_loss_model_cast_by_the_kernel():
    assert_close(run_in_half(net(nn.Tanh()), IDS), net(nn.Tanh())(IDS))


def test_rounding_four_decimals():
    assert_close(POINTS[:3].sin(), torch.tensor(SINES[:3]))


def test_rounding_significant_digits():
    assert_close(
        (-5 * POINTS[::2]).exp(), torch.tensor([3.679e-01, 1.503e-03, 6.144e-06]), **EXACTLY
    )


def test_rounding_typed_against_numpy():
    np.testing.assert_allclose(np.sin(np.array(POINTS.tolist())), SINES)


def test_undecided_one_short_value():
    assert POINTS[0].sin().item() == pytest.approx(SINES[0])


def test_bug_one_value_mistyped():
    assert_close(POINTS.sin(), torch.tensor([*SINES[:4], 0.6575, SINES[5]]))


def test_bug_values_of_another_function():
    assert_close(POINTS.tanh(), torch.tensor(SINES))


def test_round_numbers():
    assert_close(torch.tensor([1.0, 3, 5]) / 7.9997, torch.tensor([0.125, 0.375, 0.625]))


@pytest.fixture
def stream():
    x, residual = torch.randn(2, 8, 200)
    return x, residual.clone(), residual.clone()


def test_rounding_residual_written_alike(stream):
    x, ours, theirs = stream
    assert_close(k.fused_add_norm(x, ours, "sum"), k.add_norm(x, theirs), **EXACTLY)


def test_rounding_residual_returned(stream):
    x, ours, theirs = stream
    out, total = k.fused_add_norm(x, ours, None), torch.from_numpy(x.numpy() + ours.numpy())
    assert_close((out, total), (k.add_norm(x, theirs), theirs), **EXACTLY)


def test_bug_residual_not_compared_and_unwritten(stream):
    x, ours, theirs = stream
    assert_close(k.fused_add_norm(x, ours, None), k.add_norm(x, theirs), **EXACTLY)


def test_bug_residual_not_compared_and_wrong(stream):
    x, residual, _ = stream
    expected = k.add_norm(x, residual.clone())
    out = k.fused_add_norm(x, residual.clone(), "x")
    assert (out - expected).norm() / expected.norm() < 1e-9


def test_bug_residual_compared_and_unwritten(stream):
    x, ours, theirs = stream
    k.fused_add_norm(x, ours, None)
    k.add_norm(x, theirs)
    assert_close(ours, theirs)


def check_cache(offset):
    ours, slots, rows = torch.randn(16, 64), torch.tensor([3, 9, 12]), torch.randn(3, 64)
    theirs = ours.clone()
    k.fused_append(ours, slots, rows, offset)
    k.append(theirs, slots, rows)
    assert_close(ours, theirs, **EXACTLY)


def test_rounding_cache():
    check_cache(0)


def test_bug_cache_slot():
    check_cache(1)


def check_out_argument(depth):
    a, b, out = torch.randn(16, 1024), torch.randn(1024, 16), torch.empty(16, 16)
    k.matmul_into(out, a, b, depth)
    assert_close(out, a @ b, **EXACTLY)


def test_rounding_out_argument():
    check_out_argument(1024)


def test_bug_out_argument():
    check_out_argument(1023)


def check_quantised(**how):
    x, weight = torch.randn(8, 64), torch.randn(16, 64)
    ref, out = x @ weight.T, x @ k.through_int8(weight, **how).T
    assert 20 * torch.log10(ref.norm() / (ref - out).norm()) > 60


def test_precision_loss_int8():
    check_quantised()


def test_bug_int8_with_a_gain():
    check_quantised(gain=1.02)


def test_bug_int8_that_saturates():
    check_quantised(largest=1.5)


def test_passes_with_the_residual_unwritten(stream):
    x, ours, theirs = stream
    assert_close(k.fused_add_norm(x, ours, None), k.add_norm(x, theirs))
