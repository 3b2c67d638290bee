"""The measurements beside a verdict, against assert_close and plain NumPy."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from closecall._arrays.compare.agreement import agreement
from closecall._arrays.convert import to_numpy
from closecall._arrays.windows import Sides


def measured(actual, expected):
    return agreement(Sides(to_numpy(actual, "actual"), to_numpy(expected, "expected")))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "complex64"])
@pytest.mark.parametrize("seed", range(3))
def test_each_tolerance_passes_and_a_fifth_less_does_not(dtype, seed):
    generator, dtype = torch.Generator().manual_seed(seed), getattr(torch, dtype)
    x, z, w = torch.randn(3, 5000, dtype=dtype, generator=generator)
    eps = torch.finfo(dtype).eps
    expected = x + x.sgn() / 8
    actual = expected * (1 + eps * z) + eps * w
    pairs = measured(actual, expected)["passing"]
    assert len(pairs) >= 2
    for pair in pairs:
        assert_close(actual, expected, **pair)
        with pytest.raises(AssertionError):
            assert_close(actual, expected, **{name: 0.8 * each for name, each in pair.items()})


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_bands_hold_every_element_and_their_largest_error(dtype):
    x, z = np.random.default_rng(0).standard_normal((2, 300_000))
    expected = (np.maximum(x, 0) ** 5).astype(dtype)
    expected[:3] = 1, np.finfo(dtype).smallest_subnormal, np.finfo(dtype).tiny
    actual = (expected + 1e-4 * z).astype(dtype)
    found, error = measured(actual, expected), np.abs(actual - expected)
    bands = found["by_magnitude"]
    assert sum(band["total"] for band in bands) == expected.size
    for band in bands:
        inside = (expected > 0) & (expected >= band["from"]) & (expected < band["below"])
        inside = inside if band["below"] else expected == 0
        assert (band["total"], band["max_abs"]) == (inside.sum(), error[inside].max())
    top = expected >= bands[0]["from"]
    assert bands[0]["max_ulp"] == (error[top] / np.spacing(expected[top])).max()
    bits = np.log2(np.linalg.norm(expected) / np.linalg.norm(error))
    assert bits - 0.1 <= found["bits"] <= bits


def test_equal_arrays_agree_in_all_the_bits_that_they_have():
    x = torch.tensor([1, -torch.inf, torch.nan, 0]).bfloat16()
    found = measured(x, x.float())
    assert (found["bits"], found["passing"]) == (8, [{"rtol": 0, "atol": 0}])
    assert [band["total"] for band in found["by_magnitude"]] == [1, 1]


def test_no_tolerance_passes_a_nan_on_one_side():
    found = measured(np.array([1, np.nan]), np.array([1.0, 2.0]))
    assert (found["bits"], found["passing"]) == (None, [])
