"""The command as a user runs it. Only what needs a process of its own gets one."""

import json
import re
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from command_line import in_process

from closecall import Verdict

MODULE = (sys.executable, "-m", "closecall")
JUDGE = ("judge", "out.npy", "--reference", "ref.py:project", "--inputs", "in.npz")
KEYS = ["format_version", "failures", "passed", "groups", "audit", "problems"]
FIGURES = {"mismatched", "total", "max_abs", "max_rel", "atol", "rtol"}

NOISY = """
import atexit, os
print("on import")
atexit.register(print, "on exit")

def project(x, weight):
    print("in the call")
    os.write(1, b"below Python")
    return x @ weight
"""


@pytest.fixture
def run(tmp_path):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((2, 64, 64), np.float32)
    np.savez(tmp_path / "in.npz", weight=weight, x=x)
    np.save(tmp_path / "out.npy", x @ weight)
    (tmp_path / "ref.py").write_text("project = lambda x, weight: x @ weight")

    return partial(in_process, cwd=tmp_path)


@pytest.fixture
def spawn(run, tmp_path):
    def spawn(*args, command=MODULE):
        done = subprocess.run([*command, *args], cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done

    return spawn


def python_with(prelude):
    return sys.executable, "-c", f"{prelude}; from closecall.__main__ import main; main()"


def test_version_from_the_installed_script(spawn):
    done = spawn("--version", command=[Path(sys.executable).with_name("closecall")])
    assert (done.returncode, done.stdout) == (0, f"closecall {version('closecall')}\n")


def test_a_pass_is_only_json_though_the_reference_prints(spawn, tmp_path):
    (tmp_path / "ref.py").write_text(NOISY)
    done = spawn(*JUDGE, "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0
    assert list(report) == KEYS
    assert (report["format_version"], report["failures"], report["problems"]) == (1, [], [])
    (entry,) = report["passed"]
    assert (entry["kind"], entry["test"], entry["dtype"]) == ("rounding", "out.npy", "float32")
    assert entry["tolerance"]["rtol"] > 0
    for words in ("on import", "in the call", "below Python", "on exit"):
        assert words in done.stderr


def test_a_fault_exits_1_with_strict_json(run, tmp_path):
    out = np.load(tmp_path / "out.npy")
    out[3, 5] = np.nan
    np.save(tmp_path / "out.npy", out)
    done = run(*JUDGE, "--json", "--precision", "cuda+tf32")
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.returncode, report["passed"]) == (1, [])
    (entry,) = report["failures"]
    added = {"test", "group", "op", "dtype", "device", *FIGURES}
    assert set(entry) == added | set(Verdict(kind="bug").to_dict())
    assert (entry["kind"], entry["cause"], entry["precision"]) == ("bug", "non-finite", "cuda+tf32")
    assert entry["where"]["ranges"] == [[3, 3], [5, 5]]
    assert (entry["mismatched"], entry["total"], entry["max_abs"]) == (1, 4096, "inf")


def test_the_report_keeps_a_users_text_on_any_console(run, tmp_path):
    name = "[/bold] é"
    (tmp_path / "ref.py").write_text(f"project = lambda x, weight: {{{name!a}: x @ weight}}")
    np.save(tmp_path / "out.npy", -np.load(tmp_path / "out.npy"))
    done = run(*JUDGE, encoding="ascii")
    assert done.returncode == 1
    assert done.stdout.startswith("closecall: bug, sign")
    assert r"[/bold] \xe9" in done.stdout


def test_every_unusable_input_is_reported(run):
    done = run("judge", "[red]a.pt", "--reference", "ref.py:projet", "--inputs", "ref.py", "--json")
    problems = json.loads(done.stdout)["problems"]
    assert done.returncode == 2
    assert [problem["input"] for problem in problems] == ["[red]a.pt", "ref.py", "ref.py:projet"]
    assert "closecall: [red]a.pt does not exist\n" in done.stderr
    assert "did you mean 'project'?" in done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((*JUDGE, "--precision", "[/fast]"), "unknown precision '[/fast]'"),
        (("judge", "out.npy", "--reference", r"C:\ref.py"), "must look like file.py:name"),
        (("judge", "out.npy"), "--reference"),
        (("out.npy",), "No such command"),
    ],
)
def test_a_wrong_option_exits_2(run, args, message):
    done = run(*args)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_without_torch_there_is_one_message(spawn):
    done = spawn(*JUDGE, command=python_with("import sys; sys.modules['torch'] = None"))
    assert (done.returncode, done.stdout) == (2, "")
    message = "closecall: judging needs PyTorch, which is not installed: pip install torch\n"
    assert done.stderr == message


@pytest.mark.parametrize(
    ("args", "absent"),
    [
        (["--help"], ["numpy", "torch"]),
        (["triage", "passed.log"], ["numpy", "torch"]),
        (["compare", "out.npy", "out.npy"], ["torch"]),
    ],
)
def test_a_light_command_needs_no_heavy_library(spawn, tmp_path, args, absent):
    (tmp_path / "passed.log").write_text("===== 1 passed in 0.1s =====")
    without = python_with(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    assert spawn(*args, command=without).returncode == 0


def test_an_internal_error_exits_3(run, monkeypatch):
    monkeypatch.setattr("closecall._cli.judge.split_reference", None)
    done = run(*JUDGE, "--json")
    (problem,) = json.loads(done.stdout)["problems"]
    assert done.returncode == 3
    assert re.match(r"internal error at closecall/\S+\.py:\d+ \(TypeError", problem["message"])
