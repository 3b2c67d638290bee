"""Harnesses with no parser of their own, and the logs of programs that pass."""

import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from triage_tools import answers, only, read_text

from closecall._output.results.outcome import Outcome

BUILD = "[ 12%] Building CXX object a.o\n" * 1000
UNDECIDED = "undecided", None
EQUALITY = "sum.cc:9: Failure\nExpected equality of these values:\n"
NEAR = (
    "sum.cc:9: Failure\n"
    "The difference between ref[i] and out[i] is {0}, which exceeds 1e-4, where\n"
    "ref[i] evaluates to {0},\nout[i] evaluates to {1}, and\n1e-4 evaluates to 0.0001.\n"
)
POLYGRAPHY = (
    "[I] Comparing Output: '{0}' (dtype=float16, shape=(2, 8))\n"
    "[I]   Absolute Difference | Stats: mean=0.001, min=0 at (0, 1), max={1} at (1, 4)\n"
    + "       (0.001, 0.002) |   4 | ####\n" * 20
    + "[E]   {2} | Output: '{0}' | Difference exceeds tolerance (rel=0.001, abs=1e-05)\n"
)


def in_googletest(output, status="  FAILED  "):
    return f"[ RUN      ] Sum.Rows\n{output}\n[{status}] Sum.Rows (1 ms)\n"


# Each with its verdict, and all the figures that it gives.
CASES = {
    "googletest, equality": (
        in_googletest(f"{EQUALITY}  got\n    Which is: 1.000001\n  1.f\n    Which is: 1"),
        UNDECIDED,
        {"max_abs": 1e-6},
    ),
    "googletest, a status": (
        in_googletest(f"{EQUALITY}  code\n    Which is: 3\n  0"),
        UNDECIDED,
        {},
    ),
    "googletest, a loop": (
        in_googletest("".join(NEAR.format(each, 2 * each) for each in (0.5, 1.25, 3.5))),
        ("bug", "scale"),
        {"max_abs": 3.5, "atol": 1e-4},
    ),
    "googletest, a bound": (
        in_googletest("a.cc(4): error: Expected: (maxErr) <= (kTol), actual: 0.25 vs 0.01"),
        UNDECIDED,
        {"max_abs": 0.25, "atol": 0.01},
    ),
    "googletest, an exception": (
        in_googletest('unknown file: Failure\nC++ exception with description "no memory" thrown'),
        ("error", None),
        {},
    ),
    "cargo": (
        "running 1 test\ntest sum::rows ... FAILED\n\nfailures:\n\n---- sum::rows stdout ----\n"
        "thread 'sum::rows' (7) panicked at src/lib.rs:5:23:\nassertion `left == right` failed\n"
        "  left: [-2.5, 5.0, -7.0]\n right: [2.5, -5.0, 7.0]\n\n"
        "test result: FAILED. 0 passed; 1 failed; 0 ignored\n",
        ("bug", "sign"),
        {},
    ),
    "Catch2": (
        "c.cc:5: FAILED:\n  CHECK_THAT( a, b )\nwith expansion:\n  2.5f is within 0.001 of 2.0",
        UNDECIDED,
        {"max_abs": 0.5, "atol": 0.001},
    ),
    "XLA": (
        "Mismatch count 12 (1.1719%) in shape bf16[16,64] (1024 elements), abs bound 0.01, rel"
        " bound 0.02\n  actual 1.5, expected 1.25, index {3,5}, rel error 0.2, abs error 0.25",
        UNDECIDED,
        {"mismatched": 12, "total": 1024, "atol": 0.01, "rtol": 0.02},
    ),
    "Composable Kernel": (
        "Error: Incorrect results! out[0] != ref[0]: 1.75 != 0.625\n"
        "max err: 2.718281, number of errors: 990, 96.7% wrong values",
        ("bug", None),
        {"max_abs": 2.718281, "mismatched": 990},
    ),
    "benchdnn": (
        "[   2][DST][0:2] exp_f32: 41 exp: 41 got: -nan diff: nan rdiff: nan\n"
        "0:FAILED (errors:5 total:64) __REPRO: --matmul 8x8:8x8",
        ("bug", "non-finite"),
        {"mismatched": 5, "total": 64},
    ),
    "OpenVINO": (
        "Expected: 8 Actual: 6 Coordinate: 3 Diff: 2 calculated_abs_threshold: 0.5"
        " abs_threshold: 1e-05 rel_threshold: 0.001",
        UNDECIDED,
        {"atol": 1e-5, "rtol": 0.001},
    ),
    "ONNX Runtime": (
        "expected 1.5 (3fc00000), got 1.25 (3fa00000), diff: 0.25, tol=0.01 idx=9. 3 of 80 differ",
        UNDECIDED,
        {"mismatched": 3, "total": 80},
    ),
    "ggml": ("  ADD(type=f32,ne=[8,1]): [ADD] NMSE = 1.5 > 0.000000100 FAIL", ("bug", None), {}),
    "ggml, NaN": (
        "  ADD(type=f32,ne=[8,1]): [ADD] NaN at index 3 (Vulkan0=nan CPU=1.250000) FAIL",
        ("bug", "non-finite"),
        {},
    ),
    "Polygraphy": (
        POLYGRAPHY.format("mask", 0.5, "PASSED") + POLYGRAPHY.format("y", 0.0123, "FAILED"),
        UNDECIDED,
        {"max_abs": 0.0123, "atol": 1e-5, "rtol": 0.001},
    ),
    "dynamo": (
        "RMSE (res-fp64): 0.25000, (ref-fp64): 0.01000 and shape=torch.Size([4])",
        UNDECIDED,
        {},
    ),
    "neighbours that all fail": (
        "".join(f"Mismatch at {n}: got {n % 3}.25, expected {n}.5\n" for n in range(8, 14)),
        ("bug", None),
        {},
    ),
    "scattered elements, which may have cancelled": (
        "".join(f"Mismatch at {n**3}: got {n % 3}.25, expected {n}.5\n" for n in range(8, 14)),
        UNDECIDED,
        {},
    ),
    "a complete list": (
        "AssertionError: Number of mismatched elements: 2\n"
        "Mismatch at index (4,): tensor1[(4,)] = 0.5, tensor2[(4,)] = 0.75\n"
        "Mismatch at index (90,): tensor1[(90,)] = -1.5, tensor2[(90,)] = -1.0",
        UNDECIDED,
        {"mismatched": 2, "max_abs": 0.5},
    ),
    "a helper's maxima": (
        "ValueError: max_abs_diff=1.19e-07, maxRelErr: 2.1e-07 (dtype=torch.float32, atol=0)",
        ("rounding", None),
        {"max_abs": 1.19e-7, "max_rel": 2.1e-7, "atol": 0},
    ),
    "the same, of a check that may have passed": (
        "max_abs_diff=1.19e-07, maxRelErr: 2.1e-07 (dtype=float32)\nindices: FAILED",
        UNDECIDED,
        {"max_abs": 1.19e-7, "max_rel": 2.1e-7},
    ),
    "the same, after another's failure": (
        "indices: FAILED\nmax_abs_diff=1.19e-07, maxRelErr: 2.1e-07 (dtype=float32)",
        UNDECIDED,
        {"max_abs": 1.19e-7, "max_rel": 2.1e-7},
    ),
    "grouped digits": (
        "AssertionError: 1,024 of 4,096 elements differ",
        UNDECIDED,
        {"mismatched": 1024, "total": 4096},
    ),
    "columns": (
        "FATAL ERROR\n  expected  computed\n 1  0.5  -0.5\n 2  1.25  -1.25\n 3  3.5  -3.5",
        ("bug", "sign"),
        {},
    ),
    "an index that is no error": (
        "AssertionError: Location of the maximum difference: 359; max error in row 5",
        UNDECIDED,
        {},
    ),
    "words between a label and its figure": (
        "AssertionError: max error between host and device: 0.25, max rel diff (dq, ref) = 0.5",
        UNDECIDED,
        {"max_abs": 0.25, "max_rel": 0.5},
    ),
    "a count of errors": (
        "Found 12 errors in 640 locations",
        UNDECIDED,
        {"mismatched": 12, "total": 640},
    ),
    "a low cosine": ("AssertionError: cos_sim=0.31 < 0.99", ("bug", None), {}),
    "a cosine at a loose limit": ("AssertionError: cosine 0.84 is below 0.85", UNDECIDED, {}),
    "a cosine by its function": (
        "E   assert 0.31 > 0.99\nE    +  where 0.31 = cosine_similarity(tensor([1.5]), x)",
        ("bug", None),
        {},
    ),
    "the SQNR of 4 bits": ("AssertionError: SQNR 14.2 dB is too low, expected > 20", UNDECIDED, {}),
    "NaN in words": ("AssertionError: output has 12 NaNs", ("bug", "non-finite"), {}),
    "NaN in the reference": ("AssertionError: reference output contains NaN", UNDECIDED, {}),
    "NaN by its function": (
        "E   assert not tensor(True)\nE    +  where tensor(True) = <built-in method isnan>(x)",
        ("bug", "non-finite"),
        {},
    ),
    "no NaN": ("AssertionError: has_nan=False, no NaN found", UNDECIDED, {}),
    "two floats": ("E   assert 0.30000000000000004 == 0.3", ("rounding", None), {}),
    "two counts": ("AssertionError: expected 3 got 4", UNDECIDED, {}),
    "an error that quotes numbers": ("ValueError: expected 0.5, got 1.5", ("error", None), {}),
}


@pytest.mark.parametrize("before", ["", BUILD], ids=["alone", "late"])
@pytest.mark.parametrize(("text", "answer", "figures"), CASES.values(), ids=CASES)
def test_the_figures_are_read_and_no_others(text, answer, figures, before):
    entry = only(f"{before}{text}\n")
    assert (entry.verdict.kind, entry.verdict.cause) == answer
    assert entry.figures == figures
    assert entry.verdict.summary in str(entry.verdict)


def test_a_similarity_is_given_as_an_error_in_norm():
    entry = only("AssertionError: PCC is 0.995, which is less than 0.9999")
    assert entry.verdict.evidence["in_norm"] == pytest.approx(0.1)
    assert "0.995 misses its limit of 0.9999" in entry.verdict.summary


def test_an_operands_name_tells_which_is_the_reference():
    assert "2 times the expected" in only(CASES["googletest, a loop"][0]).verdict.summary


def test_each_case_keeps_its_own_name_and_figures():
    log = "".join(POLYGRAPHY.format(*each, "FAILED") for each in (("q", 0.5), ("k", 0.25)))
    entries = read_text(f"{log}[E] FAILED | Mismatched outputs: ['q', 'k']\n").entries
    assert [(each.test, each.figures["max_abs"]) for each in entries] == [("q", 0.5), ("k", 0.25)]


def test_ctest_lists_a_program_unless_its_output_tells_more():
    log = "Test project /build\n"
    programs = [
        ("right", "   Passed", "verification failed, max error 0.5, as it must"),
        ("silent", "***Failed", ""),
        ("own", "***Failed", "max error 0.25\n3: FAILED"),
    ]
    for n, (name, status, output) in enumerate(programs, 1):
        log += (
            f"    Start {n}: {name}\n{n}: {output}\n{n}/3 Test #{n}: {name} ....{status} 0.1 sec\n"
        )
    entries = read_text(f"{log}33% tests passed, 2 tests failed out of 3\n").entries
    assert {each.test: each.figures for each in entries} == {"silent": {}, "own": {"max_abs": 0.25}}


PASSING_PYTEST = "=== test session starts ===\n{}\n=== 3 passed in 0.10s ===\n"


@pytest.mark.parametrize(
    "text",
    [
        "Max absolute difference: 1.1920929e-07\nPASSED",
        "max diff 0.0001 (tol 0.01)\ncosine similarity: 0.9999 > 0.99\nrel error 3e-4 < 1e-3",
        "Mismatched: 0 / 4096, no mismatch found\nTotal: 10, Failed: 0\n# FAIL:  0\nFAIL: 0",
        "expected 1.0000001, got 1.0000002, diff 1e-7, tol 1e-5",
        "100% tests passed, 0 tests failed out of 9",
        "-- Performing Test HAVE_AVX512 - Failed\ncc -Werror=format -c error_handler.c FAILED.c",
        "Failed to open the cache\nmax diff 1e-7\nWARNING: check failed, falling back",
        '+ echo "tests failed"\n    3 |   FAIL() << "wrong results";',
        "2026-01-02 03:04:05,678 - INFO - ValueError: it was handled",
        in_googletest(
            "ValueError: on purpose\nverification failed: got 1.5, expected 2.5", "       OK "
        ),
        "running 1 test\nthread 'a::b' panicked at a.rs:1:2:\n  left: 1.5\n right: 2.5\n"
        "test a::b - should panic ... ok\ntest result: ok. 1 passed; 0 failed; 0 ignored",
        PASSING_PYTEST.format("candidate 3 FAILED: max diff 0.5"),
    ],
)
def test_a_passing_log_is_clean(text):
    assert read_text(f"{text}\n").entries == []


def test_a_later_run_that_passes_excuses_nothing():
    assert only("gemm: FAILED\n" + PASSING_PYTEST.format("..."))
    assert only("gemm: FAILED\n...\n3 passed in 0.10s\n")


@pytest.mark.parametrize(
    "start",
    [
        "=== test session starts ===",
        "[==========] Running 9 tests",
        "  Running unittests src/lib.rs\n\nrunning 9 tests",
        "Test project /b",
    ],
)
@pytest.mark.parametrize("before", ["", BUILD], ids=["alone", "late"])
def test_a_run_with_no_end_is_not_clean(start, before):
    assert "does not end" in only(f"{before}{start}\n{BUILD}").verdict.summary


def test_the_googletest_that_never_ended_is_named():
    assert only("[==========] Running 9 tests\n[ RUN      ] Sum.Rows\n").test == "Sum::Rows"


@pytest.mark.parametrize("tag", ["[1,{}]<stdout>:", "[default{}]:", "{}: ", "worker-{}  | "])
def test_interleaved_processes_are_read_apart(logs, tag):
    texts = [(logs / name).read_text("utf-8") for name in ("auto.log", "unittest.log")]
    tagged = [[tag.format(n) + line for line in text.splitlines()] for n, text in enumerate(texts)]
    order = [n for n, lines in enumerate(tagged) for _ in lines]
    random.Random(0).shuffle(order)
    mixed = "".join(tagged[n].pop(0) + "\n" for n in order)
    assert answers(read_text(mixed)) == answers(read_text("".join(texts)))


EXTREMES = ["0", "0.", "-1.", "nan", "-inf", "1e308", "5e-324", "9" * 25, "1e999", "[1.5, 2]"]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.sampled_from([text for text, _, _ in CASES.values()]), st.integers().map(random.Random))
def test_no_numbers_however_extreme_crash_the_general_reader(text, draw):
    def changed(number):
        return draw.choice(EXTREMES) if draw.random() < 0.4 else number[0]

    outcome = read_text(re.sub(r"(?<![\w.])-?\d[\d.]*(?:e-?\d+)?", changed, text))
    assert len(json.loads(outcome.as_json())["failures"]) == len(outcome.entries)
    assert all(str(entry.verdict).startswith("closecall: ") for entry in outcome.entries)


def test_a_missing_shard_is_reported(command, tmp_path):
    for index in (1, 3):
        (tmp_path / f"{index}.json").write_text(Outcome(shard=(index, 3)).as_json())
        (tmp_path / f"{index}.log").write_text(f"{BUILD}Note: This is test shard {index} of 3.\n")
    status, _, errors = command(tmp_path)
    assert status == 2
    assert "shard 2 of 3 is missing from the sweep's results" in errors
    assert "shard 2 of 3 is missing from these logs" in errors
    (tmp_path / "2.json").write_text(Outcome(shard=(2, 3)).as_json())
    assert command(tmp_path)[0] == 0


def test_what_a_test_printed_explains_its_bare_assertion():
    entry = only(
        "=== test session starts ===\n=== FAILURES ===\n___ test_a ___\nE   assert False\n"
        f"--- Captured stdout call ---\n{BUILD[:3100]}Mismatch: max diff 0.25\n"
        "=== 1 failed in 0.10s ===\n"
    )
    assert (entry.test, entry.figures) == ("test_a", {"max_abs": 0.25})


def test_a_harness_is_heard_after_a_long_run_of_pytest():
    assert only(PASSING_PYTEST.format(BUILD * 20) + BUILD + "Outputs do not match\n")
