import os

import pytest


@pytest.fixture(scope="module")
def run(run_samples):
    return run_samples("test_trouble.py", "--closecall-seconds=2", "--closecall-memory=0.2")


def test_outcomes_and_status_are_those_of_a_plain_run(run, run_samples):
    plain = run_samples("test_trouble.py", flagged=False)
    assert (run.status, run.tally) == (plain.status, plain.tally)
    assert run.tally == "8 failed, 1 passed, 1 xfailed"
    assert "closecall summary" not in plain.output


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("test_fails_once", "did not come back"),
        ("test_race_in_the_first_run", "but the first by far more"),
        ("test_raises", "failed in another way (SystemExit: second "),
        ("test_sleeps", "over 2 s; raise --closecall-seconds"),
        ("test_grows", "over 0.2 GB; raise --closecall-memory"),
        ("test_breaks_the_analysis", "which closecall does not know"),
    ],
)
def test_trouble_is_one_undecided_line(run, name, words):
    assert run.failures[name]["kind"] == "undecided"
    section = run.output.partition(f" {name} _")[2].partition("- closecall -")[2].splitlines()
    assert section[1].startswith("closecall: undecided. ") and words in section[1]
    assert section[2].startswith("___")


def test_later_failures_are_still_judged(run):
    assert run.failures["test_after_all_that"]["kind"] == "rounding"


def test_only_numerical_failures_run_twice_and_each_run_is_torn_down(run):
    assert sorted((run.folder / "teardowns.txt").read_text().split()) == [
        "test_expected_to_fail",
        *["test_grows"] * 2,
        "test_not_numerical",
        *["test_sleeps"] * 2,
    ]
    assert run.failures["test_not_numerical"]["kind"] == "undecided"
    assert "1 failure not judged" in run.output


def test_a_tests_text_cannot_steer_the_terminal(run):
    assert "\x1b" not in run.output and r"\x1b[31mrun" in run.output


@pytest.mark.skipif(os.name != "posix", reason="only POSIX lets the plugin outlive a crash")
def test_a_crash_of_the_interpreter_leaves_the_report_and_the_status(run_samples):
    run = run_samples("test_crash.py", "--junitxml=junit.xml")
    assert (run.status, run.tally) == (1, "2 failed")
    assert "crashed the process (SIGSEGV)" in run.failures["test_reads_a_null_pointer"]["summary"]
    assert "SIGSEGV" not in run.failures["test_judged_before_the_crash"]["summary"]
    assert (run.folder / "junit.xml").read_text().count("<failure") == 2


def test_stopping_at_the_first_failure(run_samples):
    run = run_samples("test_trouble.py", "-x", "-k", "after_all_that or not_run")
    assert (run.status, run.failures["test_after_all_that"]["kind"]) == (1, "rounding")
    assert run.failures["test_after_all_that"]["evidence"]["notes"][0]["finding"] == "arrays_only"


@pytest.mark.parametrize("flagged", [False, True])
def test_the_plugin_loads_nothing_heavy(run_samples, flagged):
    assert run_samples("test_imports.py", flagged=flagged).status == 0


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--closecall-precision=tf33", "unknown precision 'tf33'"),
        ("--closecall-seconds=0", "--closecall-seconds must be above 0"),
        ("--closecall-json=test_imports.py", "is Python source"),
    ],
)
def test_a_bad_flag_is_refused_before_any_test_runs(run_samples, flag, words):
    run = run_samples("test_imports.py", flag)
    assert run.status == pytest.ExitCode.USAGE_ERROR and words in run.output


def test_a_setting_without_the_flag_is_refused_only_if_it_was_typed(run_samples):
    run = run_samples("test_imports.py", "--closecall-precision=tf32", flagged=False)
    assert run.status == pytest.ExitCode.USAGE_ERROR and "without --closecall" in run.output
    configured = "-o", "addopts=--closecall-precision=tf32"
    assert run_samples("test_imports.py", *configured, flagged=False).status == 0


def test_a_report_that_cannot_be_written_leaves_the_status_alone(run_samples):
    run = run_samples("test_imports.py", "--closecall-json=pytest.ini/report.json")
    assert run.status == 0 and "report.json cannot be written" in run.output
