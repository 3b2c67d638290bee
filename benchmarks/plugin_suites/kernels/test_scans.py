import backend
import numpy as np
import pytest
import torch
from torch.testing import assert_close


@pytest.mark.parametrize(("length", "transpose"), [(8, False), (8, True), (20000, False)])
def test_cumsum(length, transpose):
    x = torch.randn(length, 4).T if transpose else torch.randn(4, length)
    assert_close(backend.cumsum(x), x.cumsum(-1))


@pytest.mark.parametrize("width", [4096, 4099])
def test_row_sum(width):
    x = 10 * torch.randn(64, width)
    assert_close(x.sum(1), backend.row_sum(x))


def test_softmax():
    logits = 4 * torch.randn(16, 500)
    expected = logits.softmax(-1).numpy()
    np.testing.assert_allclose(expected, backend.softmax(logits.numpy()))
