"""The command, on real Dask clusters."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from sweep_tools import CLOSECALL, backend, closecall, swept

UNRULY = ["--backend", backend("unruly"), "--ops", "exp,cos,tan,tanh,sin", "--timeout", "5"]
# Without the crash and the hang, which take seconds each.
CALM = [*UNRULY[:2], "--ops", "exp,log,tanh,sin,logsumexp", "--samples", "3"]


def until(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    result = swept(*CALM, "--workers", "1", cwd=folder)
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
    alone = swept(*words[2:], "--workers", "1", cwd=tmp_path)
    assert (alone["failures"], alone["passed"]) == ([linear], [])

    assert (tmp_path / "page.md").read_text().startswith("## closecall sweep")
    test = "test_compare_cpu_nn_functional_linear_cpu_float64"
    assert f"op_ut,test.test_ops.TestCommonCPU,{test}\n" in (tmp_path / "cases.txt").read_text()
    assert f"=test/test_ops.py::TestCommonCPU::{test}\n" in (tmp_path / "skip.txt").read_text()


def test_a_crash_and_a_hang_cost_one_sample_each(tmp_path):
    result = swept(*UNRULY, "--workers", "1", cwd=tmp_path)
    errors = [each for each in result["failures"] if each["kind"] == "error"]
    assert [(each["op"], each["cause"]) for each in errors] == [
        ("cos", "crash"),
        ("tan", "timeout"),
    ]
    assert "in hang, at " in errors[1]["summary"] and errors[0]["group"] == "error, crash: cos"
    assert {each["op"] for each in result["passed"]} >= {"cos", "tanh", "sin"}
    if os.name == "posix":
        assert is_gone(int((tmp_path / "stuck.pid").read_text()))


def test_merged_shards_are_one_run(plain, tmp_path):
    for part in (1, 2):
        result = swept(*CALM, "--shard", f"{part}/2", "--workers", "1", cwd=tmp_path)
        assert 0 < len(result["passed"]) < len(plain["passed"])
        (tmp_path / f"{part}.json").write_text(json.dumps(result))
    merged = closecall("triage", "2.json", "1.json", "--json", cwd=tmp_path)
    assert json.loads(merged.stdout) == plain


def test_a_cluster_of_the_teams_own(plain, tmp_path):
    def start(*words):
        command = [sys.executable, "-m", "dask", *words, "--scheduler-file", "scheduler.json"]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path))
        stack.callback(process.terminate)
        return psutil.Process(process.pid)

    def address():
        file = tmp_path / "scheduler.json"
        return file.exists() and file.read_text().endswith("}") and json.loads(file.read_text())

    with ExitStack() as stack:
        start("scheduler", "--port", "0")
        scheduler = until(address)["address"]
        workers = [start("worker", "--no-nanny", "--nthreads", count) for count in "12"]
        assert swept(*CALM, "--scheduler", scheduler, cwd=tmp_path) == plain
        assert not [child for worker in workers for child in worker.children()]


@pytest.mark.skipif(os.name != "posix", reason="it sends SIGINT")
def test_an_interrupted_sweep_listens_on_loopback_and_resumes(plain, tmp_path):
    gate = tmp_path / "gate"
    command = [*CLOSECALL, "sweep", *CALM, "--workers", "1", "--markdown", "page.md"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | {"GATE": str(gate)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        until(lambda: gate.exists() and list(tmp_path.glob(".closecall_cache/*.jsonl")))
        family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
        sockets = [each for member in family for each in member.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    assert process.returncode == 130 and "resume" in said and "Traceback" not in said
    assert not (tmp_path / "page.md").exists()
    assert all(is_gone(each.pid) for each in family)
    with next(tmp_path.glob(".closecall_cache/*.jsonl")).open("a") as journal:
        journal.write('\n["sin/float32/0", {"verd')  # as if the power had failed

    resumed = closecall("sweep", *CALM, "--json", cwd=tmp_path)
    assert "resuming after" in resumed.stderr
    assert json.loads(resumed.stdout) == plain
    assert not (tmp_path / ".closecall_cache").exists()


def test_a_baseline_flags_only_changes(plain, tmp_path):
    gone = plain["passed"][0] | {"kind": "bug"}
    not_run = gone | {"test": "unruly/erf/float32/0"}
    earlier = plain | {"failures": [*plain["failures"], gone, not_run]}
    (tmp_path / "baseline.json").write_text(json.dumps(earlier))
    run = closecall("sweep", *CALM, "--baseline", "baseline.json", "--workers", "1", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "0 new, 0 worse, 0 changed, 1 fixed" in run.stdout and gone["test"] in run.stdout


def test_another_device(tmp_path):
    (tmp_path / "port.py").write_text(
        f"import sys\nsys.path.append({str(Path(__file__).parents[1])!r})\n"
        "import toy_device\ntoy_device.FACTORS['tanh_backward'] = 1.01\n"
        "def eager(function):\n    return function\n"
    )
    words = ["--device", "toy", "--backend", "port:eager", "--ops", "tanh,tensor_split,ones,t"]
    result = swept(*words, "--gradients", "--workers", "1", cwd=tmp_path)
    assert [group["name"] for group in result["groups"]] == ["bug, scale: tanh_backward"]
    assert result["failures"][0]["device"] == "toy" and len(result["passed"]) > 10


def test_onnx_runtime_says_that_it_has_no_backward(tmp_path):
    words = ["--backend", "onnxruntime", "--ops", "tanh", "--gradients", "--workers", "1"]
    run = closecall("sweep", *words, "--json", cwd=tmp_path)
    result = json.loads(run.stdout)
    assert run.returncode == 2 and "cannot run a backward pass" in run.stderr
    assert result["passed"] and not any(each["backward"] for each in result["passed"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ops adddmm", "no op 'adddmm' in PyTorch's OpInfo; did you mean 'addmm'"),
        ("--dtypes float31", "no dtype 'float31'"),
        ("--device nowhere", "the device 'nowhere' cannot be used"),
        ("--backend onnx", "did you mean 'onnxruntime'"),
        ("--scheduler nonsense://127.0.0.1:1", "cannot be reached"),
        ("--shard 3/2", "--shard takes I/N"),
        ("--samples 0", "--samples takes"),
        ("--workers 0", "--workers takes"),
        ("--only sum", "--only takes"),
        ("--markdown no/page.md", "cannot be written"),
        ("--baseline none.json", "none.json"),
    ],
)
def test_bad_input_is_refused_before_any_work(words, message, tmp_path):
    one = [] if "workers" in words or "scheduler" in words else ["--workers", "1"]
    run = closecall("sweep", *words.split(), *one, cwd=tmp_path)
    assert (run.returncode, run.stdout) == (2, "")
    assert message in run.stderr and not list(tmp_path.iterdir())
