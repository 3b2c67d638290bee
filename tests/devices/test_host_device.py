"""Every entry point on a device that is not the CPU, with float64 and without."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

HERE = Path(__file__).parent
BUILD = """
import sys
from torch.utils.cpp_extension import load
load("host_device", [sys.argv[1]], ["-O0"], build_directory=".", is_python_module=False)
"""
MODEL = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
def row_sums(x):
    return x.sum(1)
def eight(x):
    return x[:, :8].sum(1)
if __name__ == "__main__":
    torch.save(x := torch.randn(4, 8, device="host"), "x.pt")
    torch.save(row_sums(x), "sums.pt")
"""
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler"),
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host_device")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for ninja
    command = [sys.executable, "-c", BUILD, HERE / "host_device.cpp"]
    subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, check=True)
    return folder / "host_device.so"


@pytest.fixture(params=["with_float64", "without_float64"])
def python(request, library, tmp_path):
    device = {"HOST_DEVICE_LIBRARY": str(library)}
    device["HOST_DEVICE_FLOAT64"] = str(int(request.param == "with_float64"))

    paths = [str(tmp_path), str(HERE), os.environ.get("PYTHONPATH")]
    device["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def run(*words):
        command = [sys.executable, "-m", *map(str, words)]
        options = {"capture_output": True, "text": True}
        return subprocess.run(command, cwd=tmp_path, env=os.environ | device, **options)

    return run


def test_the_functions(python):
    run = python("pytest", "-pno:cacheprovider", "--tb=short", HERE / "host_calls.py")
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_plugin(python, tmp_path):
    flags = "--closecall-json=report.json", "--junitxml=junit.xml", "-ojunit_family=xunit2"
    run = python("pytest", "-pno:cacheprovider", "--tb=short", *flags, HERE / "host_failures.py")
    failures = json.loads((tmp_path / "report.json").read_text())["failures"]
    found = {each["test"].partition("::test_")[2]: each["kind"] for each in failures}
    assert found == {name: name.partition("_")[0] for name in found}, run.stdout
    assert len(found) == (HERE / "host_failures.py").read_text().count("def test_")
    for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase"):
        assert case.find("properties") is None  # xunit2 has none
        assert f"closecall_kind={found[case.get('name')[5:]]}" in case.findtext("system-out")


@pytest.fixture
def command(python, tmp_path):
    """With the device installed as a vendor's is, so that `import torch` registers it."""
    (package := tmp_path / "host_port-1.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: host_port\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[torch.backends]\nhost = host_port:register\n")
    (tmp_path / "model.py").write_text(MODEL)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((4, 8), np.float32))

    def run(*words):
        done = python("closecall", *words, "--json")
        assert done.returncode in (0, 1), done.stderr
        return json.loads(done.stdout)

    return run


def test_the_sweep_command(command):
    ops = "tanh,tensor_split,ones,t,addmm,nn.functional.conv1d"
    result = command("sweep", "--device", "host", "--gradients", "--samples", "3", "--ops", ops)
    assert [group["name"] for group in result["groups"]] == ["bug, scale: tanh_backward"]
    assert result["failures"][0]["device"] == "host" and len(result["passed"]) > 20


def test_the_probe_command(command):
    """The device's arithmetic is the CPU's."""
    found, on_cpu = (command("probe", "--device", each)["contract"] for each in ("host", "cpu"))
    assert found == on_cpu and found


def test_the_locate_command(command):
    words = "--device", "host", "--reference", "model.py:model", "--inputs", "x.npy"
    (found,) = command("locate", *words)["failures"]
    assert (found["kind"], found["where"]["op"]) == ("bug", "tanh_backward")


def test_the_verify_command(command):
    words = "--device", "host", "--reference", "model.py:row_sums", "--inputs", "x.npy"
    result = command("verify", "model.py:row_sums", "model.py:eight", *words, "--trials", "20")
    assert [len(result[each]) for each in ("passed", "failures")] == [1, 1]
    assert result["failures"][0]["kind"] == "bug"


def test_the_judge_and_compare_commands_read_what_the_device_saved(command, python):
    assert python("model").returncode == 0
    words = "--reference", "model.py:row_sums", "--inputs", "x.pt"
    assert len(command("judge", "sums.pt", *words)["passed"]) == 1
    assert len(command("compare", "sums.pt", "sums.pt")["passed"]) == 1
