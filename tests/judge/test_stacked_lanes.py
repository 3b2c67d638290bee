"""Lanes that share one tensor must err as they would one by one."""

import pytest
import torch
import torch.nn.functional as F

from closecall import Precision
from closecall._analysis.error_model import stacked
from closecall._analysis.error_model.estimate import SamplingPlan, estimate_errors
from closecall._analysis.error_model.rules import is_primitive
from closecall._program.capture.isolation import Call
from closecall._program.capture.trace import record
from closecall._program.lower import lower
from closecall._program.settings import replaying

PROGRAMS = {
    "norm": lambda x: F.layer_norm(x * 0.3, (8,)),
    "scalar": lambda x: x.exp().sum() * x.sum(-2) + 0.1,
    "scan": lambda x: (x / 3).cumsum(-1),
    "product": lambda x: (x / 3) @ x.T.sin(),
    "choice": lambda x: (x * 1.1).floor() + (x / 3).topk(2).values.sum(),
    "complex": lambda x: torch.fft.fft(x / 3) * (0.1 + 0.3j),
    "offset": lambda x: (x / 3).flatten().as_strided_scatter(x[0].exp(), (8,), (2,), 3),
    "empty": lambda x: (x / 3)[:0].exp(),
}


@pytest.mark.parametrize(
    "plan", [SamplingPlan(8), SamplingPlan(32, amplified=True)], ids=["plain", "scouts"]
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_sigma_is_the_same(name, plan, monkeypatch):
    trace = record(Call(PROGRAMS[name], (torch.randn(8, 8),), {}, 0), set())

    def sigma():
        with replaying():
            program = lower(trace.program, is_primitive)
            return estimate_errors(program, Precision(matmul_operands="tf32"), plan, 0)[0].sigma

    together = sigma()
    monkeypatch.setattr(stacked, "_MAX_STACKED", -1)
    torch.testing.assert_close(together, sigma(), rtol=1e-5, atol=0)
    assert name == "empty" or together.any()
