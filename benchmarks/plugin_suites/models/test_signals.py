import host_ops
import modeling
import numpy as np
import pytest
import torch
import torch.nn.functional as F

SIGNAL = np.random.default_rng(12).standard_normal((4, 200)).astype(np.float32)


def test_dft():
    want = torch.fft.rfft(torch.from_numpy(SIGNAL))
    torch.testing.assert_close(torch.from_numpy(host_ops.dft(SIGNAL)), want, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("size", [256, 214])
def test_fft_convolution(size):
    x, kernel = torch.from_numpy(SIGNAL), torch.randn(16)
    want = F.conv1d(F.pad(x, (15, 0))[:, None], kernel.flip(0)[None, None])[:, 0]
    assert torch.allclose(modeling.fft_convolve(x, kernel, size), want, rtol=1e-6)


def test_spectrum_against_numpy():
    np.testing.assert_allclose(host_ops.dft(SIGNAL), np.fft.rfft(SIGNAL).conj(), atol=1e-3)


def test_cholesky_solve():
    a, b = torch.randn(32, 32), torch.randn(32, 4)
    gram = a @ a.T + 0.1 * torch.eye(32)
    got = torch.cholesky_solve(b, torch.linalg.cholesky(gram))
    torch.testing.assert_close(got, torch.linalg.solve(gram, b), rtol=1e-6, atol=1e-6)


def test_qr_reconstructs():
    a = torch.randn(40, 24)
    q, r = torch.linalg.qr(a)
    assert torch.allclose(q @ r, a)


def test_singular_values_float64(rng):
    a = rng.standard_normal((40, 24))
    got = torch.linalg.eigvalsh(torch.from_numpy(a).T @ torch.from_numpy(a)).flip(0).sqrt()
    np.testing.assert_array_equal(got.numpy(), np.linalg.svd(a, compute_uv=False))


def test_pairwise_distances():
    x = torch.randn(30, 12, dtype=torch.float64)
    want = (x[:, None] - x).norm(dim=-1)
    torch.testing.assert_close(host_ops.pairwise_distances(x), want, rtol=1e-10, atol=1e-10)


def test_fft_round_trip():
    x = torch.from_numpy(SIGNAL)
    torch.testing.assert_close(torch.fft.irfft(torch.fft.rfft(x)), x)


def test_spectral_gate_gradcheck():
    x, gate = torch.randn(2, 6, dtype=torch.complex128)
    assert torch.autograd.gradcheck(modeling.SpectralGate.apply, (x.requires_grad_(), gate))
