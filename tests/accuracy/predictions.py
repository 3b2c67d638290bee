"""The error model's predictions. No other file in this folder imports closecall's inside."""

from typing import NamedTuple

from torch import Tensor

from closecall._analysis.error_model.estimate import SamplingPlan, estimate_errors
from closecall._analysis.error_model.rules import is_primitive, rule_for
from closecall._analysis.error_model.rules.fallback import FALLBACK
from closecall._analysis.error_model.rules.registry import RULES
from closecall._analysis.measure.bound import ErrorBound
from closecall._core.formats import format_of
from closecall._program.capture.isolation import Call
from closecall._program.capture.trace import record
from closecall._program.compat import has_composite_kernel as has_composite_kernel
from closecall._program.decompositions import DECOMPOSITIONS as DECOMPOSITIONS
from closecall._program.lower import lower
from closecall._program.settings import replaying

# Each rule, by the name of an op that gets it.
REGISTRY = {**RULES, "fallback": FALLBACK}

# As the judge asks for them: at first, for a large program, and when it is in doubt.
MONTE_CARLO = SamplingPlan(8)
QUICK = SamplingPlan(1, thorough=False)
AMPLIFIED = SamplingPlan(32, amplified=True)


class Predicted(NamedTuple):
    exact: Tensor
    sigma: Tensor  # the RMS error of each element, or of each part of a complex one
    inherited: Tensor  # the same without the output's own rounding; for integers, the widest miss


class Prediction:
    """What the error model makes of `reference(x)`, which has one output."""

    def __init__(self, reference, x, contract):
        trace = record(Call(reference, (x,), {}, 0), set())
        with replaying():
            self._program, self._contract = lower(trace.program, is_primitive), contract

    @property
    def rules(self):
        """The name and the rule of each op that is left after lowering."""
        return [(node.name, rule_for(node)) for node in self._program.nodes]

    def by(self, plan):
        (output,) = self._program.outputs
        with replaying():
            (estimate,) = estimate_errors(self._program, self._contract, plan, 0)
            bound = ErrorBound(estimate, format_of(output.dtype), output.size)
        return Predicted(bound.exact, bound.sigma, estimate.sigma)


def recorded_ops(function, x):
    return {node.name for node in record(Call(function, (x,), {}, 0), set()).program.nodes}
