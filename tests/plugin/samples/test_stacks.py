"""Tests that need PyTorch's own harness, or its compiler."""

import torch
import under_test as k
from torch.testing._internal.common_device_type import instantiate_device_type_tests, ops
from torch.testing._internal.common_dtype import floating_types
from torch.testing._internal.common_utils import TestCase
from torch.testing._internal.opinfo.core import OpInfo, SampleInput


def samples(op, device, dtype, requires_grad, **_):
    for depth in (4, 2048):
        yield SampleInput(
            *(torch.randn(n, device=device, dtype=dtype) for n in ((16, depth), (depth, 16)))
        )


MM = OpInfo("mm", dtypes=floating_types(), sample_inputs_func=samples)


class TestKernels(TestCase):
    @ops([MM], allowed_dtypes=[torch.float32])
    def test_serial(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            args = sample.input, *sample.args
            self.assertEqual(k.serial_matmul(*args), op(*args))


instantiate_device_type_tests(TestKernels, globals(), only_for="cpu")


def test_compiled():
    def normalise(x):
        return x / (x * x).sum(-1, keepdim=True).sqrt()

    torch.manual_seed(0)
    x = torch.randn(8, 3000)
    torch.testing.assert_close(torch.compile(normalise)(x), normalise(x), rtol=0, atol=0)
