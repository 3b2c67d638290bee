"""Comparisons shared by the tests."""

import torch


def assert_verbose_allclose(got, want, rtol, atol):
    if not torch.allclose(got, want, rtol=rtol, atol=atol):
        raise AssertionError(f"largest difference: {(got - want).abs().max().item():.3g}")


def assert_matches_wide(got, wide, atol):
    """Compare a kernel's result with a reference computed in a wider type."""
    torch.testing.assert_close(got, wide.to(got.dtype), rtol=0, atol=atol)


def relative_error(got, want):
    return ((got - want).norm() / want.norm()).item()
