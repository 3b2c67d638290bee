"""Contracts, their names, and the formats that they refer to."""

import ml_dtypes
import numpy as np
import pytest

from closecall import InputError, Precision
from closecall._core.formats import FORMATS
from closecall._precision import as_text, parse_precision

NAMED = {
    "default": Precision(),
    "strict": Precision(intermediates="wide"),
    "tf32": Precision(matmul_operands="tf32", conv_operands="tf32"),
    "cuda": Precision(
        conv_operands="tf32", accumulator_rounding="toward-zero", narrow_partial_sums=True
    ),
    "tpu": Precision(matmul_operands="bfloat16", conv_operands="bfloat16", flush_to_zero=True),
}


@pytest.mark.parametrize("name", NAMED)
def test_a_name_and_its_record_stand_for_each_other(name):
    assert (
        parse_precision(name)
        == parse_precision(NAMED[name])
        == parse_precision(f" {name.upper()} ")
    )
    assert str(NAMED[name]) == name


def test_no_contract_is_the_default_one():
    assert parse_precision(None) == parse_precision("default")


@pytest.mark.parametrize("first", NAMED)
@pytest.mark.parametrize("second", NAMED)
def test_names_combine_in_any_order_and_print_as_names(first, second):
    combined = parse_precision(f"{first}+{second}").declared
    assert (
        combined
        == parse_precision(f"{second}+{first}").declared
        == parse_precision(str(combined)).declared
    )


def test_a_combination_allows_what_either_part_does():
    both = parse_precision("cuda+tf32").declared
    assert (both.matmul_operands, both.narrow_partial_sums) == ("tf32", True)
    assert parse_precision("tf32+tpu").declared == NAMED["tpu"]
    assert parse_precision("strict+tf32").declared.intermediates == "wide"


def test_only_auto_follows_what_was_observed():
    assert parse_precision("auto").settle(NAMED["cuda"]) == NAMED["cuda"]
    assert str(parse_precision("strict+auto").settle(NAMED["tf32"])) == "strict+tf32"
    assert parse_precision("default").settle(NAMED["cuda"]) == NAMED["default"]


def test_a_contract_with_no_name_prints_as_code():
    assert str(Precision(accumulator="float16")) == "Precision(accumulator='float16')"


@pytest.mark.parametrize(
    ("given", "message"),
    [("fp32", "'fp32'.*strict"), ("cuda+", "''"), ("cuda,tf32", r"cuda\+tf32"), (1e-5, "float")],
)
def test_an_unknown_contract_is_named(given, message):
    with pytest.raises(InputError, match=message):
        parse_precision(given)


def test_a_record_checks_its_fields():
    with pytest.raises(ValueError, match="accumulator cannot be 'half'; use one of"):
        Precision(accumulator="half")
    with pytest.raises(TypeError):
        Precision("tf32")


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"tf32", "tf32x3", "bfloat16x3"}))
def test_formats_agree_with_ml_dtypes(name):
    ours, theirs = FORMATS[name], ml_dtypes.finfo(np.dtype(name))
    assert (ours.fraction_bits, ours.min_exponent) == (theirs.nmant, theirs.minexp)
    assert ours.largest == float(theirs.max)


@pytest.mark.parametrize(
    "text",
    [
        "hopper",
        "cuda+tf32+ampere",
        "strict+cdna2+cdna3",
        "tf32x3+blackwell",
        "float16:block=8:terms=24:sum=10",
        "cuda+flush_to_zero=true+ada+bfloat16:block=4:down:pairwise:flush",
    ],
)
def test_a_contract_with_a_matrix_unit_prints_as_it_is_written(text):
    assert str(parse_precision(text).declared) == text
    assert parse_precision("+".join(reversed(text.split("+")))) == parse_precision(text)


def test_any_field_can_be_given_as_text():
    contract = Precision(matmul_operands="bfloat16", math_library="fast", flush_to_zero=True)
    assert parse_precision(as_text(contract)).declared == contract
    assert parse_precision("hopper").declared == Precision(matrix_unit="Hopper")


@pytest.mark.parametrize(
    ("declared", "settled"),
    [
        ("cuda", "cuda+hopper"),
        ("auto", "cuda+hopper"),
        ("cuda+tf32", "cuda+tf32+hopper"),
        ("cuda+ampere", "cuda+ampere"),
        ("auto+ampere", "cuda+ampere"),
        ("tf32", "tf32"),
    ],
)
def test_cuda_and_auto_take_the_architecture_at_hand_unless_one_is_named(declared, settled):
    observed = parse_precision("cuda+hopper").declared
    assert str(parse_precision(declared).settle(observed)) == settled


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("half:block=4", "unknown matrix unit"),
        ("float16:block=0", "block must be from 1 to 1024"),
        ("float16:sum=many", "sum must be from 1 to 52"),
        ("float16:sideways", "cannot have 'sideways'"),
        ("float16:block=6:pairwise", "needs a block of 2, 4, 8"),
        ("accumulator=half", "accumulator cannot be 'half'"),
    ],
)
def test_a_part_that_is_written_wrongly_is_named(given, message):
    with pytest.raises(InputError, match=message):
        parse_precision(given)
