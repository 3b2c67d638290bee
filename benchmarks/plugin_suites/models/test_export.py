import unittest

import host_ops
import modeling
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn


@pytest.fixture
def backbone():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.LeakyReLU(0.0125), nn.Conv2d(16, 8, 3)]
    model = nn.Sequential(*layers)
    model(torch.randn(4, 3, 12, 12))
    return model.eval()


@pytest.mark.parametrize("edit", [None, "compress_weights", "strip_slopes"])
def test_backbone_in_onnx_runtime(backbone, edit):
    x = torch.randn(2, 3, 12, 12)
    got = host_ops.run_onnx(backbone, x, edit and getattr(host_ops, edit))
    np.testing.assert_allclose(backbone(x).detach().numpy(), got, rtol=1e-6)


def test_mlp_in_onnx_runtime(rng):
    model = nn.Sequential(nn.Linear(96, 192), nn.GELU(), nn.LayerNorm(192), nn.Linear(192, 10))
    x = torch.tensor(rng.normal(size=(16, 96)), dtype=torch.float32)
    with torch.no_grad():
        assert np.allclose(host_ops.run_onnx(model.eval(), x), model(x), rtol=1e-7, atol=1e-8)


def test_golden_softmax():
    logits = torch.tensor([0.5, -1.25, 2.0, 0.75, -0.5, 1.5], dtype=torch.float16)
    golden = torch.tensor([0.09974416, 0.01733294, 0.44702231, 0.12807404, 0.03669383, 0.27113274])
    torch.testing.assert_close(logits.softmax(0).float(), golden, rtol=1e-5, atol=1e-6)


def test_golden_upsample():
    ramp = torch.tensor([[[[1.0, 2.0, 4.0, 8.0]]]])
    golden = torch.tensor([1.0, 1.25, 1.75, 2.5, 3.5, 5.0, 7.0, 8.0])
    assert torch.allclose(modeling.upsample_twice(ramp)[0, 0, 0], golden, atol=1e-4)


class BoxTests(unittest.TestCase):
    def setUp(self):
        corners = 200 * torch.rand(20, 2)
        self.boxes = torch.cat([corners, corners + 300 + 300 * torch.rand(20, 2)], 1)

    def test_iou(self):
        low, high = self.boxes[:, :2], self.boxes[:, 2:]
        area = (high - low).prod(-1)
        sides = torch.min(high[:, None], high) - torch.max(low[:, None], low)
        shared = sides.clamp(min=0).prod(-1)
        got = torch.from_numpy(host_ops.box_iou(self.boxes.numpy(), self.boxes.numpy()))
        self.assertTrue(torch.allclose(got, shared / (area[:, None] + area - shared), atol=1e-5))

    def test_area_resize(self):
        image = 255 * torch.rand(1, 3, 60, 60)
        for factor in (1, 5, 6):
            with self.subTest(factor=factor):
                tiles = image.unflatten(3, (-1, factor)).unflatten(2, (-1, factor))
                got = F.interpolate(image, size=60 // factor, mode="area")
                torch.testing.assert_close(got, tiles.mean(5).mean(3), rtol=0, atol=1e-6)
