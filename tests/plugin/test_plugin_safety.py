from xml.etree import ElementTree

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
        *["test_after_all_that"] * 2,
        "test_expected_to_fail",
        "test_not_numerical",
    ]
    assert run.failures["test_not_numerical"]["kind"] == "undecided"
    assert "1 failure not judged" in run.output


def test_a_tests_text_cannot_steer_the_terminal(run):
    assert "\x1b" not in run.output and r"\x1b[31mrun" in run.output


@pytest.mark.parametrize("workers", [0, 1])
def test_a_second_run_that_ends_its_process_costs_only_its_own_verdict(run_samples, workers):
    run = run_samples("test_crash.py", "--junitxml=junit.xml", f"-n{workers}")
    assert (run.status, run.tally) == (1, "4 failed")
    assert len(list(ElementTree.parse(run.folder / "junit.xml").iter("failure"))) == 4
    before, exits, crashes, after = run.failures.values()
    assert [each["kind"] for each in (before, exits, crashes, after)] == [
        *("bug", "undecided", "undecided", "bug")
    ]
    assert "ended the process (exit status 0)" in exits["summary"]
    assert "ended the process" in crashes["summary"] and crashes["summary"] in run.output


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
def test_a_bad_flag_is_refused_before_any_test_runs(tmp_path, capsys, flag, words):
    assert pytest.main([str(tmp_path), "--closecall", flag]) == pytest.ExitCode.USAGE_ERROR
    assert words in capsys.readouterr().err


def test_a_setting_without_the_flag_is_refused_only_if_it_was_typed(tmp_path, capsys):
    flag = "--closecall-precision=tf32"
    assert pytest.main([str(tmp_path), flag]) == pytest.ExitCode.USAGE_ERROR
    assert "without --closecall" in capsys.readouterr().err
    status = pytest.main([str(tmp_path), "-o", f"addopts={flag}"])
    assert status == pytest.ExitCode.NO_TESTS_COLLECTED


def test_a_report_that_cannot_be_written_leaves_the_status_alone(run_samples):
    run = run_samples("test_imports.py", "--closecall-json=pytest.ini/report.json")
    assert run.status == 0 and "report.json cannot be written" in run.output
