"""Unusable input is named, loses nothing else, and never looks like a clean run."""

import gzip
import io
import json
import random
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from triage_tools import answers, failed, only, read, read_text, torch_message

from closecall._output.results.overview import as_markdown, as_table, overview
from closecall._triage import prefilter, sources

FAILURE = failed("t.py::test_a", torch_message(3, 64, 0.5, 0.125)).encode()
NOISE = random.Random(0).randbytes(5000)
LAUGHS = '<?xml version="1.0"?><!DOCTYPE t [<!ENTITY a "aaaa">]><testsuite>&a;</testsuite>'


def nested(data, layers):
    return nested(gzip.compress(data), layers - 1) if layers else data


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (NOISE, "binary"),
        (b"\xff\xfe" + NOISE, "binary"),
        (bytes(5000), "binary"),
        (b"\x1f\x8b" + NOISE, "damaged"),
        (b"PK\x03\x04" + NOISE, "damaged"),
        (b"\x28\xb5\x2f\xfd" + NOISE, "zstd -dc"),
        (nested(FAILURE, 6), "layers deep"),
        (LAUGHS.encode(), "XML entity"),
        (b"<testsuite><testcase name='a'>", "damaged XML"),
        (b'{"format_version": 1, "failures": [', "not valid JSON"),
        (b'{"format_version": 9, "failures": []}', "upgrade"),
        (b'{"format_version": 1, "failures": [{"test": 3}]}', "damaged result"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_file_is_named_and_the_others_are_read(tmp_path, content, cause):
    (tmp_path / "bad").write_bytes(content)
    (tmp_path / "good").write_bytes(FAILURE)
    outcome = read(tmp_path)
    (problem,) = outcome.problems
    assert problem.input == str(tmp_path / "bad")
    assert problem.message.startswith(problem.input)
    assert cause in problem.message
    assert ([entry.test for entry in outcome.entries], outcome.status) == (["t.py::test_a"], 2)


def test_the_command_reports_a_missing_file_and_the_rest(command, tmp_path):
    status, printed, errors = command(tmp_path / "gone.log", "-", "--json", stdin=FAILURE)
    assert status == 2
    assert "gone.log cannot be read" in errors
    assert [len(json.loads(printed)[key]) for key in ("failures", "problems")] == [1, 1]


def test_an_empty_log_is_a_warning(command):
    status, printed, errors = command()
    assert (status, printed) == (0, "No failures.\n")
    assert "warning: standard input is empty" in errors


def test_what_comes_before_the_damage_is_kept(logs):
    packed = gzip.compress(FAILURE + b"\n".join(b"%d" % n for n in range(50_000)))
    report = (logs / "junit.xml").read_bytes()
    for content in (packed[: len(packed) // 2], report[: len(report) // 2]):
        outcome = read_text(content)
        assert outcome.entries
        assert "damaged" in outcome.problems[0].message


def test_one_bad_member_does_not_hide_the_others():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("core", NOISE)
        archive.writestr("run.log", FAILURE)
    outcome = read_text(buffer.getvalue())
    assert outcome.problems[0].input.endswith("run.log/core")
    assert len(outcome.entries) == 1


def test_limits_refuse_and_say_so(monkeypatch):
    monkeypatch.setattr(prefilter, "MAX_LINE", 1 << 19)
    monkeypatch.setattr(sources, "ALWAYS_ALLOWED", 1 << 20)
    monkeypatch.setattr(sources, "MAX_RATIO", 100)
    for content, cause in (
        (FAILURE + b"a" * (1 << 20), "has a line of more than"),
        (gzip.compress(FAILURE + (b"a" * 999 + b"\n") * 4000), "unpacks to more than"),
    ):
        outcome = read_text(content)
        assert cause in outcome.problems[0].message
        assert len(outcome.entries) == 1


@pytest.mark.parametrize(
    "text",
    [
        "tests/test_a.py ..F..   [ 40%]",
        "3 failed, 20 passed in 1.50s",
        "FAILED (failures=2)",
        "//tests:gemm_test      FAILED in 3.1s",
        "3/9 Test #3: gemm ...........***Failed    0.02 sec",
        "--- FAIL: TestGemm (0.00s)",
        "not ok 3 - gemm",
        '```json\n{\n  "format_version": 1,\n  "failures": [\n',
        "gemm: verification failed",
        "gemm: fail on avx2",
        "Outputs differ",
        "Results do not match the reference",
        "make[2]: *** [Makefile:12: check] Error 1",
        "gemm.cu:12:5: error: expected a semicolon",
        "container exited with code 137",
        "##[error]Process completed with exit code 139.",
        'Traceback (most recent call last):\n  File "a.py", line 1, in <module>',
        '<testsuite tests="4" failures="2"></testsuite>',
    ],
)
@pytest.mark.parametrize("before", ["", "compiling\n" * 1000], ids=["alone", "late"])
def test_an_unknown_form_of_failure_is_not_clean(text, before):
    entry = only(text if text.startswith("<") else f"{before}{text}\n")
    assert "cannot read" in entry.verdict.summary


def test_a_run_that_counts_more_failures_than_it_shows_says_so():
    log = f"=== test session starts ===\n{FAILURE.decode()}=== 4 failed in 1.00s ===\n"
    assert "4 failed, of which 1 can be read" in read_text(log).entries[1].verdict.summary


PIECES = [
    "nan",
    "inf",
    "-",
    "1e999",
    "0",
    "9" * 400,
    "...",
    "[",
    ")",
    "j",
    "\n",
    "E ",
    "\x1b[",
    "\\n",
]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 300), st.sampled_from(PIECES) | st.text(max_size=5)),
    max_size=40,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(
    st.sampled_from(["line.log", "quiet.log", "unittest.log", "junit.xml"]), EDITS, st.booleans()
)
def test_no_mangled_log_crashes_the_readers(logs, name, edits, is_joined):
    text = (logs / name).read_text("utf-8")
    for share, length, piece in edits:
        at = int(share * len(text))
        text = text[:at] + piece + text[at + length :]
    outcome = read_text(text.replace("\n", " ") if is_joined else text)
    assert len(json.loads(outcome.as_json())["failures"]) == len(outcome.entries)
    assert as_table(overview(outcome)).replace("\n", "").isprintable()
    assert as_markdown(overview(outcome)).startswith("## ")


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.floats(0.3, 1))
def test_no_cut_turns_a_fault_into_rounding(logs, share):
    text = (logs / "quiet.log").read_text("utf-8")
    rounding = {each[0] for each in answers(read_text(text)) if each[1] == "rounding"}
    for entry in read_text(text[: int(share * len(text))]).entries:
        assert entry.verdict.kind != "rounding" or any(entry.test in each for each in rounding)


@pytest.mark.parametrize(
    "piece",
    [
        "_ ",
        "a.py::",
        "FAILED ",
        "Error: ",
        "[",
        "1",
        "x: array(",
        "\\n",
        ".F",
        "max diff ",
        "[1.5, ",
        "test ",
        "got 1.5 ",
        "<testcase ",
        "a/",
    ],
)
def test_a_line_of_one_repeated_piece_is_read_to_its_end(piece):
    entries = read_text(piece.encode() * 10_000 + b" !\n" + FAILURE).entries
    assert "t.py::test_a" in [entry.test for entry in entries]
