import torch
import under_test as k


def test_loop():
    """Kept whole, its tape would hold 1.6 GB of inputs."""
    for turn in range(24):
        x = torch.randn(2**12, 2**12)
        torch.testing.assert_close(x[:4].sum(1), x[:4].double().sum(1).float(), atol=1e-2, rtol=0)
        if turn == 23:
            a, b = torch.randn(16, 1024), torch.randn(1024, 16)
            torch.testing.assert_close(k.short_matmul(a, b), a @ b)
