"""Arithmetic and elementary functions."""

import torch
from torch import Tensor

from ...._core.formats import FLOAT32
from ...._program.tensors import finite
from ..noise import MEAN_ULP, magnitude, rounding, unit
from .registry import OpContext, RoundingError, RoundingRule, add_rule, error_model

# CUDA's library is within 2 ulp and OpenCL's within 3 to 5; RMS errors are well under half that.
LIBRARY_ULPS = 1.25
# A reciprocal and a product, or a hardware quotient within 2 ulp.
_QUOTIENT_ULPS = 0.7
# exp(x) as exp2(x * log2(e)) rounds the constant and the product: 0.45u |x| each, at most.
_ARGUMENT_ERROR = 0.6
# The usual polynomials for erf have an absolute error of 1.5e-7 (Abramowitz and Stegun 7.1.26),
# which is 2.5u, and as much again from evaluating them.
_ERF_FLOOR = 2.5
# The worst float32 errors in ulp of CUDA's fast math, OpenCL's relaxed mode and JAX on TPUs.
_FAST_ULPS = {
    **dict.fromkeys(("exp", "exp2", "expm1", "pow"), 116),
    **dict.fromkeys(("log", "log2", "log10", "log1p"), 4030),
    **dict.fromkeys(("div", "reciprocal"), 198),
    **{"tanh": 8192, "erf": 16, "erfc": 145},
}
# Near their zeros these bounds are absolute.
_FAST_FLOORS = {"sin": 2**-11, "cos": 2**-11, "log": 2**-21, "log2": 2**-21, "log10": 2**-21}
# A smooth error that swings up to a bound is within three sigma of this share of it.
_SIGMA_OF_BOUND = 1 / 3

add_rule(RoundingRule(), "rsub _to_copy arange")


def _inexact_inputs(step: OpContext) -> dict[int, Tensor]:
    floats = {i: x for i, x in enumerate(step.inputs) if x.is_floating_point() or x.is_complex()}
    return {index: rounding(x, step.arithmetic) for index, x in floats.items()}


@error_model("mul")
def product(step: OpContext) -> RoundingError:
    """Each part of a complex product takes two more roundings."""
    if not step.result.is_complex():
        return RoundingError()
    return RoundingError(rounding(step.result, step.arithmetic, _QUOTIENT_ULPS))


@error_model("div reciprocal sqrt")
def quotient(step: OpContext) -> RoundingError:
    return _library(step, LIBRARY_ULPS if step.result.is_complex() else _QUOTIENT_ULPS)


def _library(step: OpContext, ulps: float) -> RoundingError:
    y, name, format = step.result, step.node.name, step.arithmetic
    if step.contract.math_library == "fast" and format is FLOAT32:
        sigma = rounding(y, FLOAT32, max(ulps, _FAST_ULPS.get(name, 0) * _SIGMA_OF_BOUND))
        return RoundingError(sigma + _FAST_FLOORS.get(name, 0) * _SIGMA_OF_BOUND)
    if step.thorough:
        return RoundingError(rounding(y, format, ulps))
    return RoundingError(relative=ulps * MEAN_ULP * format.eps)


@error_model("""
    rsqrt exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh
    atanh hypot erfinv polar
""")
def elementary(step: OpContext) -> RoundingError:
    y, error = step.result, _library(step, LIBRARY_ULPS)
    if error.independent is None:
        return error
    # Libraries may give zero for a subnormal result.
    sigma = torch.where(y.abs() < step.arithmetic.tiny, y.abs(), error.independent)
    if y.is_complex():  # put together from several real functions
        return RoundingError(2 * sigma, inputs=_inexact_inputs(step))
    return RoundingError(sigma)


@error_model("atan2 angle", discontinuous=True)
def angle(step: OpContext) -> RoundingError:
    return elementary(step)


def _through_exp(step: OpContext, exponent: Tensor) -> RoundingError:
    error = elementary(step)
    amplified = (magnitude(exponent) * magnitude(step.result)).nan_to_num_(0.0, 0.0, 0.0)
    amplified.mul_(_ARGUMENT_ERROR * unit(step.arithmetic))
    error.independent = (
        amplified if error.independent is None else error.independent.hypot(amplified)
    )
    return error


@error_model("exp")
def exponential(step: OpContext) -> RoundingError:
    return _through_exp(step, step.inputs[0])


@error_model("pow")
def power(step: OpContext) -> RoundingError:
    exponent = step.get("exponent")
    if isinstance(exponent, int | float) and exponent in (0, 1, 2):
        return product(step)
    if isinstance(exponent, int | float) and exponent in (-2, -1, -0.5, 0.5, 3):
        return elementary(step)
    return _through_exp(step, step.result.abs().log())


@error_model("erf")
def erf(step: OpContext) -> RoundingError:
    floor = torch.tensor(_ERF_FLOOR * unit(step.arithmetic)).expand(step.result.shape)
    sigma = _library(step, LIBRARY_ULPS).independent
    return RoundingError(floor if sigma is None else sigma.maximum(floor))


@error_model("erfc")
def erfc(step: OpContext) -> RoundingError:
    return _through_exp(step, step.inputs[0].clamp_min(0) ** 2 + 2)


@error_model("fmod remainder", discontinuous=True)
def remainder(step: OpContext) -> RoundingError:
    """As x - y * floor(x / y), whose product is rounded at the size of x."""
    x = torch.as_tensor(step.args[0], dtype=torch.float64).expand_as(step.result)
    return RoundingError(rounding(x, step.arithmetic))


@error_model("closecall::inject_error")
def allowance(step: OpContext) -> RoundingError:
    size = finite(step.inputs[1].abs()) * (step.get("roundings") * unit(step.accumulator))
    return RoundingError(size.expand_as(step.result))
