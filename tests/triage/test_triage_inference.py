"""What may, and above all what may not, be concluded from a message's numbers."""

import numpy as np
import pytest
import torch
from triage_tools import failed, only, torch_message

from closecall._triage.infer.stats import ulps_in
from closecall._triage.message import PrintedFloat

DTYPES = ["float16", "bfloat16", "float32", "float64"]


def verdict_of(name, message):
    return only(failed(f"t.py::test_op[{name}]", message)).verdict


def message_of(check, *arrays, **tolerances):
    with pytest.raises(AssertionError) as raised:
        check(*arrays, **tolerances)
    return f"AssertionError: {raised.value}"


def normal(dtype, seed=0):
    values = torch.randn(2048, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values.to(getattr(torch, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_named", [True, False])
def test_neighbouring_floats_are_rounding(dtype, is_named):
    due = normal(dtype) + 5
    got = torch.where(normal(dtype, 1) > 0.5, torch.nextafter(due, due + 1), due)
    message = message_of(torch.testing.assert_close, got, due, rtol=0, atol=0)
    verdict = verdict_of(dtype if is_named else "", message)
    # Unnamed 16-bit results may as well be float32 ones that lost digits.
    assert verdict.kind == "rounding" or (verdict.kind == "undecided" and not is_named)


FAULTS = {
    "a small factor": lambda x, eps: x * (1 + 100 * eps),
    "a small offset": lambda x, eps: x + 100 * eps,
    "one element": lambda x, eps: torch.cat([x[:1] * 1.25, x[1:]]),
    "small results flushed": lambda x, eps: torch.where(x.abs() < 0.02, 0, x),
}


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("seed", range(4))
def test_a_fault_is_never_rounding(dtype, fault, seed):
    due = normal(dtype, seed)
    got = fault(due, torch.finfo(due.dtype).eps)
    by_torch = message_of(torch.testing.assert_close, got, due, rtol=1e-7, atol=0)
    by_numpy = message_of(np.testing.assert_allclose, got.float().numpy(), due.float().numpy())
    kinds = {verdict_of(name, each).kind for name in (dtype, "") for each in (by_torch, by_numpy)}
    assert "rounding" not in kinds


@pytest.mark.parametrize(
    ("dtype", "narrow"), [("float64", "float32"), ("float32", "float16"), ("float32", "bfloat16")]
)
def test_a_cast_of_the_result_is_precision_loss(dtype, narrow):
    due = normal(dtype) + 6
    got = due.to(getattr(torch, narrow)).to(due.dtype)
    by_torch = message_of(torch.testing.assert_close, got, due, rtol=1e-12, atol=0)
    by_numpy = message_of(np.testing.assert_allclose, got[:8].numpy(), due[:8].numpy(), rtol=1e-12)
    for message in (by_torch, by_numpy):
        verdict = verdict_of(dtype, message)
        assert (verdict.kind, verdict.cause) == ("precision-loss", narrow)


def test_most_elements_over_a_loose_tolerance_are_not_rounding():
    message = torch_message(4000, 4096, 1.1920928955078125e-05, 3.5e-06, atol=0)
    assert verdict_of("float32", message).kind == "undecided"


def test_a_few_steps_in_one_sum_are_rounding_even_with_no_relative_error():
    message = torch_message(1, 16, 37 * 2.0**-20, 0).rpartition("Greatest rel")[0]
    assert verdict_of("", message).kind == "rounding"


@pytest.mark.parametrize(
    ("count", "indices", "cause", "ranges"),
    [
        (64, ((130,), (190,)), "block", ((128, 191),)),
        (64, ((130,), (200,)), None, None),
        (64, ((130,), (130,)), None, None),
        (63, ((130,), (190,)), None, None),
        (256, ((17, 40), (30, 33)), "block", ((16, 31), (32, 47))),
        (48, ((7, 40), (7, 3)), "row", ((7, 7), (0, 47))),
    ],
)
def test_a_tile_needs_the_count_and_two_indices_to_fit(count, indices, cause, ranges):
    message = torch_message(count, 12288, 0.01171875, 0.3125, at=indices)
    verdict = verdict_of("bfloat16", message)
    assert (verdict.cause, verdict.where and verdict.where.ranges) == (cause, ranges)


def test_a_few_integers_off_may_be_ties():
    message = "AssertionError: Tensor-likes are not equal!\n\nMismatched elements: {} / 500\n"
    message += "Greatest absolute difference: 1 at index (4,)\n"
    assert verdict_of("int64", message.format(2)).kind == "undecided"
    assert verdict_of("int64", message.format(200)).kind == "bug"


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("2.3365020751953125e-05", (49, 2.0**-21)),
        ("5.722046e-05", (15, 2.0**-18)),
        ("0.00024414", (1, 2.0**-12)),
        ("0.0031", None),
        ("nan", None),
    ],
)
def test_steps_survive_short_printing_or_are_unknown(text, steps):
    assert ulps_in(PrintedFloat(text)) == steps


@pytest.mark.parametrize(
    ("name", "op", "device", "dtype"),
    [
        (
            "TestBwdXPU.test_fn_gradgrad_linalg_solve_xpu_complex128",
            "linalg.solve",
            "xpu",
            "complex128",
        ),
        ("test_forward_mode_AD___rmatmul___cuda_float64", "__rmatmul__", "cuda", "float64"),
        ("test_compare_cpu_masked_fill_mps_bool", "masked_fill", "mps", "bool"),
        ("test_quick_core_backward_mv_cpu_bfloat16", "mv", "cpu", "bfloat16"),
        ("test_python_ref__refs_fft_rfft_cuda_float16", "_refs.fft.rfft", "cuda", "float16"),
        ("test_cast_cuda_float16_float32", None, "cuda", None),
        ("t.py::test_softmax[cuda:0-bf16]", None, "cuda", "bfloat16"),
    ],
)
def test_a_name_gives_op_device_and_dtype(name, op, device, dtype):
    entry = only(f"___ {name} ___\nE   ValueError: bad\n")
    assert (entry.op, entry.device, entry.dtype) == (op, device, dtype)
