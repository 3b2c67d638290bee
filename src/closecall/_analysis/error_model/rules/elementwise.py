"""Arithmetic and elementary functions."""

import math

import torch
from torch import Tensor

from ...._core.formats import FLOAT32
from ...._program.tensors import finite
from ..noise import MEAN_ULP, magnitude, rounding, unit
from .registry import OpContext, RoundingError, RoundingRule, add_rule, error_model

# Calibrated: CUDA's library is within 2 ulp and OpenCL's within 3 to 5; RMS errors are well under
# half that.
LIBRARY_ULPS = 1.25
# Calibrated: a reciprocal and a product, or a hardware quotient within 2 ulp.
_QUOTIENT_ULPS = 0.7
# Derived: exp(x) as exp2(x * log2(e)) rounds the constant and the product: 0.45u |x| each, at most.
_ARGUMENT_ERROR = 0.6
# Cited: the usual polynomials for erf have an absolute error of 1.5e-7 (Abramowitz and Stegun
# 7.1.26), which is 2.5u, and as much again from evaluating them.
_ERF_FLOOR = 2.5
# Cited: the worst float32 errors in ulp of CUDA's fast math, OpenCL's relaxed mode and JAX on TPUs.
_FAST_ULPS = {
    **dict.fromkeys(("exp", "exp2", "expm1", "pow"), 116),
    **dict.fromkeys(("log", "log2", "log10", "log1p"), 4030),
    **dict.fromkeys(("div", "reciprocal"), 198),
    **{"tanh": 8192, "erf": 16, "erfc": 145},
}
# Cited: near their zeros, OpenCL's relaxed mode gives these bounds as absolute errors.
_FAST_FLOORS = {"sin": 2**-11, "cos": 2**-11, "log": 2**-21, "log2": 2**-21, "log10": 2**-21}
# Derived: a smooth error that swings up to a bound is within three sigma of this share of it.
_SIGMA_OF_BOUND = 1 / 3

add_rule(RoundingRule(), "rsub _to_copy arange")


@error_model("mul")
def product(op: OpContext) -> RoundingError:
    """Each part of a complex product takes two more roundings."""
    if not op.result.is_complex():
        return RoundingError()
    return RoundingError(rounding(op.result, op.arithmetic, _QUOTIENT_ULPS))


@error_model("div reciprocal sqrt")
def quotient(op: OpContext) -> RoundingError:
    return _library(op, LIBRARY_ULPS if op.result.is_complex() else _QUOTIENT_ULPS)


def _library(op: OpContext, ulps: float) -> RoundingError:
    y, name, format = op.result, op.node.name, op.arithmetic
    if op.contract.math_library == "fast" and format is FLOAT32:
        sigma = rounding(y, FLOAT32, max(ulps, _FAST_ULPS.get(name, 0) * _SIGMA_OF_BOUND))
        return RoundingError(sigma + _FAST_FLOORS.get(name, 0) * _SIGMA_OF_BOUND)
    if op.thorough:
        return RoundingError(rounding(y, format, ulps))
    return RoundingError(relative=ulps * MEAN_ULP * format.eps)


@error_model("""
    rsqrt exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh
    atanh hypot erfinv polar
""")
def elementary(op: OpContext) -> RoundingError:
    y, error = op.result, _library(op, LIBRARY_ULPS)
    if error.independent is None:
        return error
    # Libraries may give zero for a subnormal result.
    sigma = torch.where(y.abs() < op.arithmetic.tiny, y.abs(), error.independent)
    if y.is_complex():  # put together from several real functions
        inputs = {index: rounding(x, op.arithmetic) for index, x in op.float_inputs.items()}
        return RoundingError(2 * sigma, inputs=inputs)
    return RoundingError(sigma)


@error_model("atan2 angle", discontinuous=True)
def angle(op: OpContext) -> RoundingError:
    return elementary(op)


def _through_exp(op: OpContext, exponent: Tensor) -> RoundingError:
    error = elementary(op)
    amplified = (magnitude(exponent) * magnitude(op.result)).nan_to_num_(0.0, 0.0, 0.0)
    error.add_independent(amplified.mul_(_ARGUMENT_ERROR * unit(op.arithmetic)))
    return error


@error_model("exp")
def exponential(op: OpContext) -> RoundingError:
    return _through_exp(op, op.inputs[0])


@error_model("pow")
def power(op: OpContext) -> RoundingError:
    exponent = op.get("exponent")
    if isinstance(exponent, int | float) and exponent in (0, 1, 2):
        return product(op)
    if isinstance(exponent, int | float) and exponent in (-2, -1, -0.5, 0.5, 3):
        return elementary(op)
    return _through_exp(op, op.result.abs().log())


@error_model("erf")
def erf(op: OpContext) -> RoundingError:
    floor = torch.tensor(_ERF_FLOOR * unit(op.arithmetic)).expand(op.result.shape)
    sigma = _library(op, LIBRARY_ULPS).independent
    return RoundingError(floor if sigma is None else sigma.maximum(floor))


@error_model("erfc")
def erfc(op: OpContext) -> RoundingError:
    """A polynomial times exp(-x^2). The polynomial rounds about as an exponent of 2 would."""
    return _through_exp(op, op.inputs[0].clamp_min(0) ** 2 + 2)


@error_model("fmod remainder", discontinuous=True)
def remainder(op: OpContext) -> RoundingError:
    """As x - y * floor(x / y), whose product is rounded at the size of x."""
    x = torch.as_tensor(op.args[0], dtype=torch.float64).expand_as(op.result)
    return RoundingError(rounding(x, op.arithmetic))


@error_model("closecall::inject_error")
def injected_error(op: OpContext) -> RoundingError:
    each = op.get("roundings") * unit(op.accumulator), op.get("stores") * unit(op.inside)
    size = finite(op.inputs[1].abs())
    if most := op.get("most"):
        size = size.minimum(finite(op.result.abs()) * most)
    return RoundingError((size * math.hypot(*each)).expand_as(op.result))
