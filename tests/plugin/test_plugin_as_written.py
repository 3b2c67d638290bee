import re
from pathlib import Path

import pytest

SOURCE = (Path(__file__).with_name("samples") / "test_as_written.py").read_text()
NAMED = re.findall(r"def (test_(rounding|bug|precision_loss|ill_posed|undecided)_\w+)", SOURCE)


@pytest.fixture(scope="module")
def run(run_samples):
    return run_samples("test_as_written.py", "--closecall-audit")


@pytest.mark.parametrize(("name", "kind"), NAMED)
def test_the_kind_is_the_one_in_the_name(run, name, kind):
    assert run.failures[name]["kind"] == kind.replace("_", "-"), run.failures[name]["summary"]


def test_a_mistyped_value_is_placed(run):
    assert run.failures["test_bug_one_value_mistyped"]["where"]["ranges"] == [[4, 4]]


def test_typed_values_resolve_no_more_than_their_digits(run):
    entry = run.failures["test_rounding_four_decimals"]
    assert 5e-5 < entry["resolution"] < 2e-4 and 1e-4 <= entry["tolerance"]["atol"] < 2e-4
    assert "4 significant digits" in run.failures["test_rounding_significant_digits"]["summary"]


def test_a_written_argument_is_named(run):
    for name in ("not_compared_and_unwritten", "not_compared_and_wrong"):
        assert run.failures[f"test_bug_residual_{name}"]["where"]["output"] == "residual"
    assert run.failures["test_bug_residual_compared_and_unwritten"]["cause"] == "unwritten"
    entry = run.audit["test_passes_with_the_residual_unwritten"]
    assert (entry["finding"], entry["cause"]) == ("hides-fault", "unwritten")


def test_an_integer_quantiser_is_named(run):
    assert run.failures["test_precision_loss_int8"]["cause"] == "int8"


def test_round_numbers_are_meant_exactly(run):
    assert run.failures["test_round_numbers"]["kind"] in ("bug", "precision-loss")
