import pytest


@pytest.fixture(scope="module")
def run(run_samples):
    return run_samples("test_passing.py", "--closecall-audit")


def test_it_finds_what_is_there_and_nothing_else(run):
    assert {name: entry["finding"] for name, entry in run.audit.items()} == {
        "test_too_loose_float32": "too-loose",
        "test_too_loose_wide_softmax": "too-loose",
        "test_hides_fault": "hides-fault",
        "test_flaky": "flaky",
    }
    assert (run.status, run.report["failures"]) == (0, [])
    assert "audit: 4 findings in 10 passing comparisons" in run.output


def test_it_says_what_would_pass_and_what_to_use(run):
    assert "would pass all zeros" in run.audit["test_too_loose_wide_softmax"]["remark"]
    loose = run.audit["test_too_loose_float32"]
    assert "would pass a fault of 10%" in loose["remark"] and loose["remark"] in run.output
    assert loose["tolerance"]["atol"] < 1e-3


def test_it_says_how_many_tests_its_budget_did_not_reach(run_samples):
    run = run_samples("test_passing.py", "--closecall-audit", "--closecall-audit-seconds=1e-9")
    assert run.status == 0 and "10 passing tests left unfinished" in run.output
