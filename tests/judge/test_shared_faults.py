"""A fault in PyTorch's own float64 kernel is in the reference too, and must still be found."""

from contextlib import contextmanager

import pytest
import torch

from closecall import judge


@contextmanager
def rounding_to_float32(op):
    kernel = torch.library.get_kernel(f"aten::{op}", "CPU")

    def faulty(keys, *args, **kwargs):
        result = kernel.call_boxed(keys, *args, **kwargs)
        return result.float().to(result.dtype)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, faulty, "CPU", with_keyset=True)
        yield


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize(("op", "arity"), [("addmm", 3), ("mm", 2), ("exp", 1)])
def test_agreeing_with_the_reference_is_not_enough(op, arity):
    function, args = getattr(torch, op), tuple(torch.randn(arity, 8, 8, dtype=torch.float64))
    with rounding_to_float32(op):
        verdict = judge(function, function, args)
    assert (verdict.kind, verdict.cause) == ("precision-loss", "float32")
    assert judge(function, function, args)
