"""Every rule predicts the error of real kernels: not much less, and not much more.

The ratio is the RMS, over an output, of each element's error divided by its predicted error.
It is taken for each correct kernel of a case, and the largest must lie in the band.
"""

import math
from fnmatch import fnmatchcase
from functools import lru_cache

import pytest
import torch
from case_kinds import ONE_SIGNED, SETTINGS, ZERO_MEAN
from exact_cases import EXACT_CASES, NEVER_RECORDED
from executions import in_each_order
from predictions import AMPLIFIED, MONTE_CARLO, QUICK, REGISTRY, Prediction
from rounding_cases import PROGRAMS, ROUNDING_CASES

from closecall import Precision

# Above 1.5 the judge's own test of the RMS starts to accuse a kernel. A rule for sums takes the
# worst of several orders for each element, so that any one order shows only about 0.6 of it;
# 0.4 leaves room for chance. A prediction three times too large or too small falls outside.
LOWEST, HIGHEST = 0.4, 1.5

# Where a rule is outside the band: the ratio as measured, and why. These are expected failures,
# unless the ratio moves by more than `DRIFT`, which leaves room for another CPU's kernels.
DRIFT = 1.5
OUT_OF_BAND = {
    "mul, complex-*": (0.3, "each part is given the error of the modulus"),
    "polar-*": (0.24, "a complex result is given twice a library's error, and inexact inputs"),
    "_fft_?2c-float32-*": (0.14, "there is room for a tone, and each part is given the modulus's"),
    "_fft_c2r-float32-*": (0.26, "there is room for a tone, whose errors gather in a few bins"),
    "_fft_?2c-*": (0.3, "each part is given the error of the modulus"),
    "logcumsumexp-float32-*": (0.22, "every result is given the roundings of a whole row"),
    "linalg_inv_ex-*": (0.24, "every entry is given an error relative to the matrix's norm"),
    "_upsample_bilinear2d_aa-*": (0.24, "every coordinate is given the error of the largest"),
    "mm, tf32-*-one_signed-*": (1.85, "truncation is one shared error, and is given two sigma"),
    "*m, equal terms-*-quick": (7.8, "the quick rules for sum and mm leave out bias, by design"),
    "mm, toward zero-*-zero_mean-*": (0.35, "there is room for the terms in any other order"),
    "mm, toward zero-*-one_signed-*": (1.6, "the loss is one shared error, and is given two sigma"),
}

PREDICTORS = {"monte_carlo": MONTE_CARLO, "quick": QUICK}
DATA = {ZERO_MEAN: "zero_mean", ONE_SIGNED: "one_signed"}

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


class OutOfBandError(AssertionError):
    pass


def draw(shape, interval, dtype):
    x = torch.empty(shape, dtype=torch.float64)
    return x.uniform_(*interval, generator=torch.Generator().manual_seed(0)).to(dtype)


def error_of(result, exact):
    """For complex numbers, the RMS of the two parts."""
    if exact.is_complex():
        return (result.reshape(exact.shape).to(exact.dtype) - exact).abs() / math.sqrt(2)
    return (result.reshape(exact.shape).double() - exact.double()).abs()


def ratio_of(result, predicted):
    return (error_of(result, predicted.exact) / predicted.sigma).square().mean().sqrt().item()


def assert_in_band(ratios):
    noisiest = max(ratios.values())
    if not LOWEST <= noisiest <= HIGHEST:
        harm = "faults would be missed" if noisiest < LOWEST else "correct kernels would be accused"
        found = ", ".join(f"{name} {ratio:.3g}" for name, ratio in ratios.items())
        raise OutOfBandError(
            f"observed over predicted error: {found}."
            f" The largest should be from {LOWEST} to {HIGHEST}; as it is, {harm}."
        )


def assert_reaches(prediction, op, rule_of=None):
    reached = [name for name, rule in prediction.rules if rule == REGISTRY[rule_of or op]]
    ops = sorted({name for name, _ in prediction.rules})
    assert op in reached, f"no {op} in this case gets the rule of {rule_of or op}; it runs {ops}"


def op_of(case_name):
    return case_name.partition(",")[0]


def test_every_registered_op_has_a_case():
    rounding = {case.rule_of or op_of(name) for name, case in ROUNDING_CASES.items()}
    missing = [
        f'to EXACT_CASES in exact_cases.py, add "{op}": lambda x: ...'
        if rule.is_exact
        else f'to ROUNDING_CASES in rounding_cases.py, add "{op}": case(lambda x: ...),'
        " or function(...) for a library function, or summed(...) for a sum"
        for op, rule in REGISTRY.items()
        if op not in (EXACT_CASES if rule.is_exact else rounding)
    ]
    assert not missing, "\n".join(missing)


def rounding_trials():
    for name, case in ROUNDING_CASES.items():
        for setting in case.settings:
            for interval in case.on:
                for predictor, plan in PREDICTORS.items():
                    label = f"{name}-{setting}-{DATA.get(interval, 'in_domain')}-{predictor}"
                    known = (v for key, v in OUT_OF_BAND.items() if fnmatchcase(label, key))
                    measured, reason = next(known, (None, ""))
                    expected = pytest.mark.xfail(
                        bool(measured), reason=reason, raises=OutOfBandError, strict=True
                    )
                    trial = name, setting, interval, plan, measured
                    yield pytest.param(*trial, id=label, marks=expected)


@lru_cache(maxsize=1)  # the predictors come one after the other
def run_case(name, setting_name, interval):
    case, setting = ROUNDING_CASES[name], SETTINGS[setting_name]
    x = draw(case.shape, interval, setting.dtype)
    results = {"torch": case.reference(x)}
    results |= {f"kernel {number}": kernel(x) for number, kernel in enumerate(case.kernels, 1)}
    if case.is_sum:
        results |= in_each_order(case.reference, x, setting.accumulator)
    prediction = Prediction(case.reference, x, setting.contract)
    assert_reaches(prediction, op_of(name), case.rule_of)
    return results, prediction


@pytest.mark.parametrize(("name", "setting", "interval", "plan", "measured"), [*rounding_trials()])
def test_a_rule_predicts_the_error_of_its_op(name, setting, interval, plan, measured):
    results, prediction = run_case(name, setting, interval)
    predicted = prediction.by(plan)
    ratios = {kernel: ratio_of(result, predicted) for kernel, result in results.items()}
    if measured:
        assert 1 / DRIFT < max(ratios.values()) / measured < DRIFT, ratios
    assert_in_band(ratios)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "plan"),
    [
        pytest.param((32, 64), MONTE_CARLO, id="stacked"),
        pytest.param((32, 64), AMPLIFIED, id="amplified"),
        pytest.param((160, 128), MONTE_CARLO, id="one_by_one"),  # too large to be stacked
        pytest.param((160, 128), QUICK, id="quick"),
    ],
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_errors_are_carried_through_a_program(name, shape, plan, dtype):
    program, x = PROGRAMS[name], draw(shape, ZERO_MEAN, dtype)
    assert_in_band({"torch": ratio_of(program(x), Prediction(program, x, Precision()).by(plan))})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("op", EXACT_CASES)
def test_an_exact_op_adds_no_error(op, dtype):
    function, x = EXACT_CASES[op], draw((32, 32), (-2, 2), dtype)
    prediction = Prediction(function, x, Precision())
    if op not in NEVER_RECORDED:
        assert_reaches(prediction, op)
    for plan in PREDICTORS.values():
        predicted = prediction.by(plan)
        assert not predicted.sigma.any()
        assert not error_of(function(x), predicted.exact).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("op", EXACT_CASES)
def test_an_exact_op_passes_on_the_error_of_its_input(op, dtype):
    """Norms are compared, since only some elements of an op with jumps have any error."""
    offset = 1.5 / 8 / torch.finfo(dtype).eps  # floats of this size lie 1/8 apart

    def function(x):
        return EXACT_CASES[op](x + offset - offset)

    x = draw((32, 32), (-2, 2), dtype)
    result, prediction = function(x), Prediction(function, x, Precision())
    for plan in [AMPLIFIED] if REGISTRY[op].discontinuous else PREDICTORS.values():
        predicted = prediction.by(plan)
        error, size = error_of(result, predicted.exact).norm(), predicted.inherited.norm()
        if not (result.is_floating_point() or result.is_complex()):
            size = size / 2  # a jump counts as two sigma, as it does for floats
        if error:
            assert_in_band({"torch": (error / size).item()})
        else:  # the result does not depend on the input's last digits
            assert size < 1e-100
