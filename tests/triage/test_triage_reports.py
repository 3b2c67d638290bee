"""Groups, baselines, merged results, and the forms in which they are written."""

import json
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from triage_tools import PLAIN_ENVIRONMENT, failed, read, read_text, torch_message

from closecall._core.finding import Tolerance, Where
from closecall._output.results.baseline import against_baseline
from closecall._output.results.entry import Entry
from closecall._output.results.exports import case_list
from closecall._output.results.grouping import group
from closecall._output.results.outcome import Outcome
from closecall._output.results.overview import as_markdown, as_table, overview
from closecall._verdict import Verdict

NEAR = torch_message(3, 64, 2.0**-21, 2.384185791015625e-07, atol=0, rtol=0)
GROSS = torch_message(60, 64, 2.718281745910645, 31.41592597961426)
LOSSY = torch_message(64, 64, 1.1e-07, 5.1e-08, atol=1e-12, rtol=1e-12)


def opinfo(op, message, device="xpu", dtype="float32"):
    name = f"TestCommon{device.upper()}::test_compare_cpu_{op}_{device}_{dtype}"
    return failed(f"test/test_ops.py::{name}", message)


def groups_of(outcome):
    return {each.name: len(each.tests) for each in outcome.groups}


def test_failures_fall_into_causes_worst_first():
    log = "".join(
        [
            *(opinfo(op, NEAR) for op in ("exp", "sin", "sum")),
            *(opinfo(op, LOSSY, dtype="float64") for op in ("addmm", "mv", "nn_functional_linear")),
            *(opinfo(op, f"NotImplementedError: no kernel for '{op}'") for op in ("erf", "i0")),
            *(opinfo(op, f"RuntimeError: bad size {len(op)}") for op in ("cat", "stack")),
            opinfo("flip", GROSS),
        ]
    )
    assert list(groups_of(read_text(log)).items()) == [
        ("bug: flip", 1),
        ("error: RuntimeError: bad size *", 2),
        ("precision-loss, float32: matrix products", 3),
        ("unsupported: NotImplementedError: no kernel for *", 2),
        ("rounding: float32", 3),
    ]


def test_the_judges_verdicts_group_by_their_place():
    def entry(test, **where):
        return Entry(test, Verdict(kind="bug", cause="tail", where=Where(**where)))

    entries = [entry("a", op="mm"), entry("b", op="mm"), entry("c", file="src/k.py", line=7)]
    placed, _ = group([*entries, Entry("d", Verdict(kind="rounding"))])
    assert [each.group for each in placed] == [*["bug, tail: mm"] * 2, "bug, tail: k.py:7", None]


def test_a_listed_case_is_undecided_and_joins_its_report():
    cases = [
        f"op_ext,test.test_ops.TestCommonXPU,test_compare_cpu_{op}_xpu_float64"
        for op in ("bmm", "mv")
    ]
    log = "Cases:\n{}\n{}\n~~op_ut,a.B,test_mended~~\n\n".format(*cases)
    outcome = read_text(log + opinfo("flip", GROSS) + opinfo("mv", LOSSY, dtype="float64"))
    assert groups_of(outcome) == {"bug: flip": 1, "precision-loss, float32: matrix products": 2}
    assert sorted(each.verdict.kind for each in outcome.entries) == [
        "bug",
        "precision-loss",
        "undecided",
    ]
    assert case_list(outcome.entries)[0].splitlines() == [
        "Cases:",
        "op_ut,test.test_ops.TestCommonXPU,test_compare_cpu_flip_xpu_float32",
        *reversed(cases),
    ]


def test_a_failure_that_the_cpu_shares_is_marked_and_comes_last():
    log = opinfo("flip", GROSS) + opinfo("flip", GROSS, "cpu")
    log += opinfo("roll", GROSS) + opinfo("roll", NEAR, "cpu")
    outcome = read_text(log)
    assert [each.extras["shared_with_cpu"] for each in outcome.entries] == [True, *[False] * 3]
    assert outcome.groups[-1].name == "bug: flip (the CPU fails too)"


def test_tests_of_one_name_in_two_files_stay_apart():
    reports = "".join(f"___ test_a ___\n{message}" for message in (NEAR, GROSS))
    summary = "=== short test summary info ===\nFAILED x.py::test_a\nFAILED y.py::test_a\n"
    entries = read_text(f"=== FAILURES ===\n{reports}{summary}").entries
    assert {each.test: each.verdict.kind for each in entries} == {
        "x.py::test_a": "rounding",
        "y.py::test_a": "bug",
    }


def test_a_baseline_tells_each_change():
    before = opinfo("a", NEAR) + opinfo("b", NEAR) + opinfo("c", GROSS) + opinfo("d", GROSS)
    after = opinfo("a", NEAR) + opinfo("b", GROSS) + opinfo("c", NEAR) + opinfo("e", NEAR)
    moved = read_text(after.replace("test/test_ops.py", "pytorch/test/test_ops.py"))
    entries, gone = against_baseline(moved.entries, read_text(before).entries)
    changes = {each.op: each.extras["change"] for each in entries}
    assert changes == {"a": "same", "b": "worse", "c": "changed", "e": "new"}
    assert [test.rpartition("cpu_")[2] for test in gone] == ["d_xpu_float32"]


def test_a_nameless_failure_keeps_the_name_that_saved_baselines_have():
    logs = (GROSS, "AssertionError: 0.75 != 0.5 within 7 places")
    assert [read_text(log).entries[0].test for log in logs] == [
        "unnamed failure dc4e3f47",
        "unnamed failure a55794bc",
    ]


def test_an_undecided_failure_that_grows_tenfold_is_worse():
    def run(largest):
        return read_text(opinfo("a", torch_message(3, 64, largest, 0.01))).entries

    changes = [
        against_baseline(run(each), run(1e-4))[0][0].extras["change"] for each in (3e-4, 3e-3)
    ]
    assert changes == ["same", "worse"]


def test_with_a_baseline_only_news_shows_and_fails(command, tmp_path):
    baseline = tmp_path / "baseline.json"
    earlier = read_text(opinfo("flip", GROSS) + opinfo("roll", GROSS) + NEAR)
    baseline.write_text(earlier.as_json(), "utf-16")
    known = (NEAR + opinfo("flip", GROSS)).encode()
    status, printed, _ = command("--baseline", baseline, stdin=known)
    assert (status, "flip" in printed, "roll" in printed) == (0, False, True)
    status, printed, _ = command(
        "--baseline", baseline, "--json", stdin=known + opinfo("tile", LOSSY).encode()
    )
    result = json.loads(printed)
    assert [each["change"] for each in result["failures"]] == ["same", "same", "new"]
    assert (status, len(result["fixed"])) == (1, 1)


def test_a_result_read_back_is_the_same_result(logs, tmp_path):
    first = read(logs / "auto.log", logs / "opinfo.log").as_json()
    (tmp_path / "result.json").write_text(first)
    assert read(tmp_path / "result.json", tmp_path / "result.json").as_json() == first


def test_merged_results_keep_their_verdicts_over_a_log(tmp_path):
    tolerance = Tolerance(rtol=1e-4, atol=1e-5, detects=None)
    judged = Verdict(kind="rounding", confidence="firm", tolerance=tolerance, summary="Judged.")
    for name in ("a", "b"):
        result = Outcome([Entry(f"t.py::test_{name}", judged, figures={}, failed=True)])
        (tmp_path / f"{name}.json").write_text(result.as_json())
    (tmp_path / "run.log").write_text(failed("t.py::test_a", GROSS) + failed("t.py::test_c", GROSS))
    outcome = read(tmp_path)
    assert [each.verdict for each in outcome.entries[:2]] == [judged, judged]
    assert groups_of(outcome) == {"bug: test_c": 1, "rounding": 2}


def test_the_plugins_own_text_is_a_verdict_and_no_further_failure():
    log = (
        "=== FAILURES ===\n___ test_a ___\nE   AssertionError: Tensor-likes are not close!\n"
        "------ closecall ------\nclosecall: bug, block (firm)\n  One block is wrong.\n"
        "=== closecall summary ===\nbug, block: t.py::test_a\nRuntimeError: quoted\n"
        "=== short test summary info ===\nFAILED t.py::test_a\n=== 1 failed in 1.00s ===\n"
    )
    report = (
        '<testsuite><testcase classname="t" name="test_a"><properties>'
        '<property name="closecall_kind" value="bug"/>'
        '<property name="closecall_cause" value="block"/>'
        '<property name="closecall_summary" value="One block is wrong."/></properties>'
        '<failure message="assert False"/></testcase></testsuite>'
    )
    for text in (log, report):
        (entry,) = read_text(text).entries
        assert (entry.test, entry.verdict.cause) == ("t.py::test_a", "block")
        assert entry.verdict.summary == "One block is wrong."


def test_text_from_a_log_stays_text():
    hostile = "<img src=x> [a](http://b) | ``` `@all` \x07\u202e\x9b2J"
    outcome = read_text(failed("t.py::test_a[<b>|`x`]", f"ValueError: {hostile}") + NEAR)
    table, page = as_table(overview(outcome)), as_markdown(overview(outcome), [hostile])
    assert "<img src=x> [a](http://b)" in table
    assert (table + page).replace("\n", "").isprintable()
    rendered = MarkdownIt("commonmark").enable("table").render(page)
    assert [tag for tag in ("<img", "<a ", "<b>") if tag in rendered] == []
    assert rendered.count("<td") == 2 * 4


def test_markdown_fits_an_issue_however_many_failures():
    log = "".join(failed(f"t.py::test_{n}_{'x' * 200}", GROSS) for n in range(400))
    assert len(as_markdown(overview(read_text(log)))) < 65_536


def test_pytest_accepts_the_deselect_list(command, logs, tmp_path):
    files = {option: tmp_path / option for option in ("deselect", "cases", "markdown")}
    options = [each for option, file in files.items() for each in (f"--{option}", file)]
    status, printed, _ = command(logs / "xdist.log", *options)
    assert (status, printed.partition(":")[0]) == (1, "8 failures in 8 groups")
    assert len(read(files["cases"]).entries) == 8
    assert "| 8 |" in files["markdown"].read_text()
    rerun = [sys.executable, "-m", "pytest", "test_arrays.py", f"@{files['deselect']}"]
    done = subprocess.run(rerun, cwd=logs, env=PLAIN_ENVIRONMENT, capture_output=True, check=False)
    assert b"1 passed, 8 deselected" in done.stdout


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--markdown", "LOG"], "would overwrite"),
        (["--markdown", "LOG/x.md"], "cannot be written"),
        (["--cases", "-", "--json"], "standard output"),
        (["--baseline", "LOG"], "is not valid JSON"),
    ],
)
def test_a_bad_option_is_refused_and_the_log_is_kept(command, tmp_path, options, complaint):
    (log := tmp_path / "run.log").write_text(GROSS)
    status, _, errors = command(log, *(each.replace("LOG", str(log)) for each in options))
    assert (status, complaint in errors, log.read_text()) == (2, True, GROSS)


def test_a_piped_log_needs_neither_torch_nor_numpy(logs):
    arguments = [sys.executable, "-X", "importtime", "-m", "closecall", "triage"]
    log = (logs / "auto.log").read_bytes()
    done = subprocess.run(arguments, input=log, capture_output=True, check=False)
    assert (done.returncode, done.stdout[:11]) == (1, b"23 failures")
    names = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert names & {"closecall._triage.triage", "numpy", "torch"} == {"closecall._triage.triage"}
