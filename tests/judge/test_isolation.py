"""Judging leaves the caller's world as it was."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from closecall import InputError, judge, judge_gradients, locate, tolerance
from closecall._core import locking


def settings():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled,
    )


def test_arguments_are_not_written_to():
    x = torch.randn(8, 8)
    before = x.clone()
    assert judge(lambda x: x.add_(x), lambda x: x.mul_(2), x)
    assert x.equal(before)


def test_the_output_under_test_is_not_written_to():
    x = torch.randn(64, dtype=torch.float64)
    actual = x.exp() + 1
    assert not judge(actual.numpy(), torch.exp, x)
    assert actual.equal(x.exp() + 1)


def test_copies_keep_strides_and_aliasing():
    seen = []

    def reference(whole, part):
        seen.append(part.stride())
        part.zero_()
        return whole + 1

    whole = torch.randn(6, 8)
    expected = whole + 1
    expected[1::2] = 1
    assert judge(expected, reference, (whole, whole[1::2].T))
    assert set(seen) == {(1, 16)}


@pytest.mark.parametrize("wrapped", [False, True], ids=["module", "closure"])
def test_running_statistics_stay(wrapped):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    before = copy.deepcopy(model.state_dict())
    function = (lambda x: model(x)) if wrapped else model
    assert judge(function, function, torch.randn(16, 4))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training


def test_gradients_stay():
    model, x = nn.Linear(4, 4), torch.randn(8, 4, requires_grad=True)
    model.weight.grad = torch.ones(4, 4)

    def gradients(x):
        model(x).square().sum().backward()
        return x.grad, model.weight.grad, model.bias.grad

    assert judge(gradients, gradients, x)
    assert model.weight.grad.equal(torch.ones(4, 4))
    assert model.bias.grad is None
    assert x.grad is None


def test_generators_stay():
    generator = torch.Generator().manual_seed(1)

    def noisy(x, generator):
        return F.dropout(x) + torch.randn(8, generator=generator)

    def states():
        tensors = torch.get_rng_state(), generator.get_state()
        _, key, *position = np.random.get_state()
        return [each.tolist() for each in tensors], key.tolist(), position, random.getstate()

    x = torch.randn(8)
    before = states()
    assert judge(noisy, noisy, (x, generator))
    assert states() == before


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_settings_stay(mode):
    with mode():
        before, x = settings(), torch.randn(16, 16)
        assert judge(x @ x, lambda x: x @ x, x)
        assert not judge(x @ x.T, lambda x: x @ x, x)
        assert settings() == before


def test_state_stays_when_the_reference_raises():
    norm, x = nn.BatchNorm1d(4), torch.randn(8, 4)
    before = settings(), torch.get_rng_state().tolist()
    with pytest.raises(InputError):
        judge(x, lambda x: F.dropout(norm(x)).view(5), x)
    assert not norm.running_mean.any()
    assert (settings(), torch.get_rng_state().tolist()) == before


def test_a_compiled_reference_still_compiles_afterwards():
    runs = []

    def backend(graph, _):
        def run(*args):
            runs.append(1)
            return graph(*args)

        return run

    compiled, x = torch.compile(lambda x: x.sin() * x, backend=backend), torch.randn(8)
    assert judge(x.sin() * x, compiled, x)
    runs.clear()
    compiled(x)
    assert runs


def test_a_compiled_actual_is_judged_as_compiled():
    def faulty_backend(graph, _):
        return lambda *args: [output * 1.01 for output in graph(*args)]

    def reference(x):
        return x.cos() * x

    verdict = judge(torch.compile(reference, backend=faulty_backend), reference, torch.randn(64))
    assert (verdict.kind, verdict.cause) == ("bug", "scale")


@pytest.mark.parametrize("factor", [1, 1.001])
def test_the_same_call_gives_the_same_verdict(factor):
    a, b = torch.randn(2, 32, 32)
    first = judge((a @ b).softmax(1) * factor, lambda a, b: (a @ b).softmax(1), (a, b))
    torch.manual_seed(99)
    second = judge((a @ b).softmax(1) * factor, lambda a, b: (a @ b).softmax(1), (a, b))
    assert first.to_dict() == second.to_dict()


def test_a_numba_kernel_is_not_taken_for_a_python_function():
    # It has a function's __code__, but neither its globals nor its closure.
    doubled = pytest.importorskip("numba").njit(lambda x: x + x)
    assert judge(lambda x: doubled(x.numpy()), lambda x: 2 * x, torch.randn(8))


def dropped(x):
    return F.dropout(x.sin(), 0.25)


@pytest.mark.parametrize(
    "second",
    [
        lambda f, x: judge(f, f, x).to_dict(),
        lambda f, x: tolerance(f, x),
        lambda f, x: judge_gradients(f, x).to_dict(),
        lambda f, x: locate(f, f, x).to_dict(),
    ],
    ids=["judge", "tolerance", "judge_gradients", "locate"],
)
def test_a_call_in_another_thread_waits_its_turn(second):
    x = torch.randn(64, requires_grad=True)
    entered, overlaps, waiting = threading.Event(), [], []

    def announced(x):
        entered.set()
        return dropped(x)

    def first(x):
        if not waiting:
            waiting.append(pool.submit(second, announced, x))
            overlaps.append(entered.wait(0.3))
        return dropped(x)

    alone, before = second(announced, x), (settings(), torch.get_rng_state().tolist())
    entered.clear()
    with ThreadPoolExecutor(1) as pool:
        assert judge(first, dropped, x)
    assert (overlaps, waiting[0].result()) == ([False], alone)
    assert (settings(), torch.get_rng_state().tolist()) == before


def test_a_kernel_may_call_closecall_in_its_own_thread():
    def kernel(x):
        assert judge(x.exp(), torch.exp, x)
        return x.exp()

    assert judge(kernel, torch.exp, torch.randn(8))


@pytest.mark.parametrize("polls", [False, True], ids=["blocks", "polls"])
def test_a_reference_that_waits_for_another_call_is_refused(monkeypatch, polls):
    monkeypatch.setattr(locking, "_STALL_SECONDS", 0.2)
    x = torch.randn(8)

    def reference(y):
        inner = pool.submit(judge, x, torch.clone, x)
        while polls and not inner.done():
            pass
        return y if inner.result() else -y

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(InputError, match="another thread"):
            judge(x, reference, x)
        assert pool.submit(judge, x, torch.clone, x).result()
