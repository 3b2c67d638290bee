"""What the command reports, with its worker in this process."""

import json
import os
import shlex

import pytest
from command_line import in_process
from sweep_tools import CALM, backend, swept


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    result = swept(*CALM, cwd=folder)
    assert result["failures"] and result["passed"] and not list(folder.iterdir())
    return result


def test_one_faulty_kernel_is_one_root_cause(tmp_path):
    ops = "addmm,baddbmm,mm,bmm,linear,multi_head_attention_forward"
    files = ["--markdown", "page.md", "--cases", "cases.txt", "--deselect", "skip.txt"]
    words = ["--backend", backend("addmm_in_float32"), "--ops", ops, "--dtypes", "float64"]
    result = swept(*words, "--gradients", "--samples", "3", *files, cwd=tmp_path)
    failures = result["failures"]
    assert {(each["kind"], each["cause"]) for each in failures} == {("precision-loss", "float32")}
    names = ["precision-loss, float32: addmm", "precision-loss, float32: baddbmm"]
    assert sorted(group["name"] for group in result["groups"]) == names
    attention = [each for each in failures if "attention" in each["op"]]
    assert {each["backward"] for each in attention} == {False, True}
    assert {each["op"] for each in result["passed"]} >= {"mm", "bmm"}

    linear = next(each for each in failures if each["op"] == "nn.functional.linear")
    assert linear["group"] == names[0]
    words = shlex.split(linear["command"], posix=os.name == "posix")
    alone = swept(*words[2:], cwd=tmp_path)
    assert (alone["failures"], alone["passed"]) == ([linear], [])

    assert (tmp_path / "page.md").read_text().startswith("## closecall sweep")
    test = "test_compare_cpu_nn_functional_linear_cpu_float64"
    assert f"op_ut,test.test_ops.TestCommonCPU,{test}\n" in (tmp_path / "cases.txt").read_text()
    assert f"=test/test_ops.py::TestCommonCPU::{test}\n" in (tmp_path / "skip.txt").read_text()


def test_merged_shards_are_one_run(plain, tmp_path):
    for part in (1, 2):
        result = swept(*CALM, "--shard", f"{part}/2", cwd=tmp_path)
        assert 0 < len(result["passed"]) < len(plain["passed"])
        (tmp_path / f"{part}.json").write_text(json.dumps(result))
    merged = in_process("triage", "2.json", "1.json", "--json", cwd=tmp_path)
    assert json.loads(merged.stdout) == plain


def test_a_baseline_flags_only_changes(plain, tmp_path):
    gone = plain["passed"][0] | {"kind": "bug"}
    not_run = gone | {"test": "unruly/erf/float32/0"}
    earlier = plain | {"failures": [*plain["failures"], gone, not_run]}
    (tmp_path / "baseline.json").write_text(json.dumps(earlier))
    run = in_process("sweep", *CALM, "--baseline", "baseline.json", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "0 new, 0 worse, 0 changed, 1 fixed" in run.stdout and gone["test"] in run.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ops adddmm", "no op 'adddmm' in PyTorch's OpInfo; did you mean 'addmm'"),
        ("--dtypes float31", "no dtype 'float31'"),
        ("--device nowhere", "the device 'nowhere' cannot be used"),
        ("--backend onnx", "did you mean 'onnxruntime'"),
        ("--shard 3/2", "--shard takes I/N"),
        ("--samples 0", "--samples takes"),
        ("--workers 0", "--workers takes"),
        ("--only sum", "--only takes"),
        ("--markdown no/page.md", "cannot be written"),
        ("--baseline none.json", "none.json"),
    ],
)
def test_bad_input_is_refused_before_any_work(words, message, tmp_path):
    run = in_process("sweep", *words.split(), cwd=tmp_path)
    assert (run.returncode, run.stdout) == (2, "")
    assert message in run.stderr and not list(tmp_path.iterdir())
