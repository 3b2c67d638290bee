"""Labels in any order, case or separator, and logs that say neither failed nor passed."""

from itertools import permutations

import pytest
from triage_tools import only, read_text

from closecall._triage.parsers.labelled import read_labelled

BUILD = "[ 12%] Building CXX object a.o\n" * 1000
ANYWHERE = pytest.mark.parametrize("around", ["", BUILD], ids=["alone", "amid"])
STYLES = ("_".join, " ".join, "-".join, "".join, lambda words: "".join(map(str.title, words)))


@pytest.mark.parametrize(
    ("words", "field"),
    [
        ("max abs err", "max_abs"),
        ("largest absolute difference", "max_abs"),
        ("worst error", "max_abs"),
        ("max rel diff", "max_rel"),
        ("maximum relative error", "max_rel"),
    ],
)
def test_a_label_is_read_in_any_order_and_style(words, field):
    for order in permutations(words.split()):
        for label in (*(style(order) for style in STYLES), "_".join(order).upper()):
            assert read_labelled(f"{label}=0.25").figures == {field: 0.25}, label


@pytest.mark.parametrize(
    ("text", "figures"),
    [
        ("abs error: mean 0.1, max 0.5", {"max_abs": 0.5}),
        ("max error: abs 0.5, rel 0.25", {"max_abs": 0.5, "max_rel": 0.25}),
        ("max allowed error 0.01, max error 0.5", {"max_abs": 0.5, "atol": 0.01}),
        ("max diff 0.5, tolerance (relative) 0.01", {"max_abs": 0.5, "rtol": 0.01}),
        ("max diff exceeds tolerance: 0.5 > 0.01", {"max_abs": 0.5, "atol": 0.01}),
        ("max diff exceeds 0.01", {}),
        ("7 values out of bounds (of 60)", {"mismatched": 7, "total": 60}),
        ("unpacking libgpg-error-dev:amd64 1.46-1", {}),
        ("max error (relative): 0.5", {"max_rel": 0.5}),
        ("Abs error (max): 0.5", {"max_abs": 0.5}),
        ("error_count=7", {"mismatched": 7}),
        ("max abs value 7.5, max diff 0.5", {"max_abs": 0.5}),
        ("max error 12.5%", {}),
        ("max time difference 0.5 ms", {}),
        ("mean abs error 0.5", {}),
    ],
)
def test_the_words_of_a_label_decide_its_role(text, figures):
    message = read_labelled(text)
    assert (message.figures if message else {}) == figures


@pytest.mark.parametrize(
    "text",
    [
        "y_ref=2.5 y_gpu=1.5",
        "Received: 1.5\nExpected: 2.5",
        "AssertionFailedError: expected:<2.5> but was:<1.5>",
        "output element 0 (1.5) is not the expected value 2.5",
        "C[3] is 1.5 but should be 2.5",
        "golden output 2.5, i 7, device output 1.5",
    ],
)
def test_the_two_sides_are_told_by_their_words(text):
    message = read_labelled(text)
    assert (*message.actual.elements, *message.expected.elements) == (1.5, 2.5)


@ANYWHERE
@pytest.mark.parametrize(
    "text",
    [
        "max diff 0.5 (Tolerance 0.01)",
        "rel_err=0.5 > 0.01",
        "cosine 0.5 < 0.99",
        "Got 1.5, Reference 2.5",
        "max error 5.4e+16",
        "a: rel_err=0.5 > 0.01\nb: rel_err=0.001 < 0.01 PASSED",
    ],
)
def test_figures_alone_show_a_failure_wherever_they_stand(text, around):
    assert only(f"{around}{text}\n{around}" + "upload OK\n" * bool(around))


@ANYWHERE
@pytest.mark.parametrize(
    "text",
    [
        "worst deviation 0.75",
        "conv: PASSED\nthe two backends disagree on 7 values",
        "allclose: False",
        "gemm did not pass",
        "something went wrong",
    ],
)
def test_a_doubt_stands_until_a_pass_follows(text, around):
    entry = only(f"{around}{text}\n{around}")
    assert entry.verdict.kind == "undecided"
    assert "nothing after it says that the run passed" in entry.verdict.summary
    assert entry.verdict.evidence["log"].endswith(f":{len((around + text).splitlines())}")
    assert read_text(f"{around}{text}\n{around}All tests passed\n").entries == []


@ANYWHERE
def test_only_the_whole_runs_pass_takes_back_a_word_of_failure(around):
    log = f"{around}conv shows a mismatch\n{around}gemm ... PASSED\n"
    assert "conv shows a mismatch" in only(log).verdict.summary
    assert read_text(f"{log}All tests passed\n").entries == []


def test_one_error_over_its_limit_is_found_among_many_within_it():
    within = "".join(f"case {n}: max diff 0.00{n} (tol 0.01)\n" for n in range(1, 500))
    entry = only(f"{within}case 500: max diff 0.02 (tol 0.01)\n{BUILD}upload OK\n")
    assert entry.figures == {"max_abs": 0.02, "atol": 0.01}


def test_the_measure_that_missed_its_limit_is_the_one_reported():
    entry = only("AssertionError: rel err 0.001 (limit 0.01); mean err 0.5 (limit 0.25)")
    assert "0.5 misses its limit of 0.25" in entry.verdict.summary


@pytest.mark.parametrize(
    "text",
    [
        "3 passed in 0.10s\nPost job cleanup.\n  if-no-files-found: error",
        "max diff 0.03\nTotal: 10, Failed: 0",
        "max diff 0.03\nallclose: True",
        '<testsuite tests="1"><testcase name="wrong values"/></testsuite>',
    ],
)
def test_a_pass_is_clean_with_no_warning(command, text):
    assert command(stdin=f"{text}\n".encode()) == (0, "No failures.\n", "")


def test_text_with_no_result_is_a_warning(command):
    status, _, errors = command(stdin=BUILD.encode())
    assert status == 0
    assert "shows neither a failure nor a pass" in errors
