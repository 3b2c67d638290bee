"""An OpInfo test in PyTorch's own harness, whose op computes float64 in float32."""

import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests, ops
from torch.testing._internal.common_dtype import floating_types
from torch.testing._internal.common_utils import TestCase
from torch.testing._internal.opinfo.core import OpInfo, SampleInput


def samples(op, device, dtype, requires_grad, **_):
    yield SampleInput(torch.linspace(1.1, 3, 50, dtype=dtype))


def through_float32(x):
    return torch.nn.functional.silu(x.float()).to(x.dtype)


SILU = OpInfo(
    "nn.functional.silu", op=through_float32, dtypes=floating_types(), sample_inputs_func=samples
)


class TestCommon(TestCase):
    @ops([SILU])
    def test_compare_cpu(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            due = torch.nn.functional.silu(sample.input)
            self.assertEqual(op(sample.input), due, rtol=1e-12, atol=1e-12)


class TestSizes(TestCase):
    def test_each(self):
        for size in (1, 2, 3):
            with self.subTest(size=size):
                self.assertEqual(torch.zeros(size), torch.zeros(1))


instantiate_device_type_tests(TestCommon, globals(), only_for="cpu")
