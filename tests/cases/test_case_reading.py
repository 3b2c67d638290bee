"""`closecall compare FOLDER`.

version_1/ was written by the first release. Never write it again: users hold cases like it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from closecall._cli import compare, judge
from closecall._cli.compare import Options
from closecall._output.cases import storage
from closecall._output.cases.storage import read_case
from closecall._output.results.outcome import Outcome

PINNED = Path(__file__).with_name("version_1")


@pytest.fixture
def case(tmp_path):
    return shutil.copytree(PINNED, tmp_path / "case")


def compared(folder, **options):
    compare.run_on_cases(outcome := Outcome(), folder, Options(**options))
    return outcome


def edit(case, change, signed=False):
    manifest = json.loads((case / "case.json").read_text())
    change(manifest)
    if signed:
        manifest["sha256"] = storage.manifest_checksum(manifest)
    (case / "case.json").write_text(json.dumps(manifest))


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_version_1_opens():
    case = read_case(PINNED)
    verdict = case.verdict
    assert (verdict.kind, verdict.cause, verdict.where.ranges) == ("bug", "tail", ((6, 7), (0, 7)))
    assert "15 of 64 elements wrong" in str(verdict)
    assert [each.path for each in case.outputs] == [("y",), ("rest", 0), ("rest", 1)]
    assert [(each.dtype.name, each.shape) for each in case.part("observed").values()] == [
        ("bfloat16", (8, 8)),
        ("complex64", (2,)),
        ("int64", (0, 3)),
    ]
    assert case.part("exact")["output_rest_0"].tolist() == [3 - 6j, -9j]
    assert case.part("inputs")["scales"].astype(float).tolist() == [2] * 8
    x, first, _, z, _, weight, _ = case.inputs
    assert (x.memory, x.strides, first.strides) == (first.memory, (1, 8), (8,))
    assert (z.conjugate, weight.name, case.call["kwargs"]) == (True, "fc.weight", {"power": 3})
    observed, exact, sigma = (case.part(p)["output_y"] for p in ("observed", "exact", "sigma"))
    assert (abs(observed.astype(float) - exact) > case.limit * sigma).sum() == 15


def test_the_script_of_version_1_still_runs(run_script):
    assert "output_y: 15 of 64 wrong" in run_script(PINNED).output


def test_it_needs_no_torch(python, tmp_path):
    page = tmp_path / "page.html"
    done = python("closecall", "compare", PINNED, "--json", "--html", page, without="torch")
    assert (done.returncode, done.stderr) == (1, "")
    (entry,) = json.loads(done.stdout)["failures"]
    assert (entry["cause"], entry["dtype"], entry["mismatched"]) == ("tail", "bfloat16", 15)
    assert 0.9 < entry["agreement"]["bits"] < 1.1  # the error is half of the norm
    assert "data:image/png" in page.read_text() and "rows 6..7" in page.read_text()


DAMAGE = {
    "case.json is missing": lambda case: (case / "case.json").unlink(),
    "not valid JSON": lambda case: (case / "case.json").write_text('{"format": "closec'),
    "not closecall's": lambda case: (case / "case.json").write_text("[]"),
    "case.json has changed": lambda case: edit(case, lambda m: m.update(limit=500)),
    "no format_version": lambda case: edit(case, lambda m: m.pop("format_version")),
    "version 2, and this release reads up to 1; upgrade": lambda case: edit(
        case, lambda m: m.update(format_version=2, files=None)
    ),
    "does not describe it": lambda case: edit(case, lambda m: m.pop("outputs"), signed=True),
    "inputs.safetensors is missing": lambda case: (case / "inputs.safetensors").unlink(),
    "exact.safetensors has 0 bytes": lambda case: (case / "exact.safetensors").write_text(""),
    "observed.safetensors has changed": lambda case: flip_last_bit(case / "observed.safetensors"),
    "git lfs pull": lambda case: (case / "sigma.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1"
    ),
    "does not exist": shutil.rmtree,
}


@pytest.mark.parametrize("said", DAMAGE)
def test_a_damaged_or_newer_case_gets_a_message(said, case):
    DAMAGE[said](case)
    outcome = compared(case)
    (problem,) = outcome.problems
    assert (outcome.status, outcome.entries) == (2, [])
    assert said in problem.message


def test_what_a_later_release_may_add_is_left_aside(case):
    def add(manifest):
        manifest["later"] = manifest["inputs"][0]["later"] = manifest["files"]["later"] = {}
        manifest["verdict"]["evidence"] = {"finding": "wrong_band", "worst": "in another form"}

    edit(case, add, signed=True)
    assert "15 of 64 elements wrong" in compared(case).as_text()


def test_a_trip_through_windows_does_no_harm(case):
    text = (case / "case.json").read_text()
    (case / "case.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (case / "repro.py").unlink()
    assert compared(case / "case.json").status == 1


def test_a_folder_of_cases_is_read_past_a_damaged_one(case):
    flip_last_bit(shutil.copytree(case, case.with_name("broken")) / "exact.safetensors")
    shutil.copytree(case, case.with_name(".closecall-0.tmp"))
    outcome = compared(case.parent)
    assert [Path(each.test).name for each in outcome.entries] == ["case"]
    assert [Path(each.input).name for each in outcome.problems] == ["broken"]


def test_one_argument_must_be_a_case(case, tmp_path):
    (tmp_path / "empty").mkdir()
    for given in (tmp_path / "empty", case / "exact.safetensors"):
        assert "give EXPECTED" in compared(given).problems[0].message
    assert "--precision" in compared(case, precision="tf32").problems[0].message


def test_the_judge_command_saves_once(tmp_path):
    x = np.linspace(1, 2, 64, dtype=np.float32)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", -np.log(x))
    (tmp_path / "logarithm.py").write_text("def reference(x):\n    return x.log()\n")
    given = tmp_path / "y.npy", f"{tmp_path / 'logarithm.py'}:reference", tmp_path / "x.npy"
    first, second = Outcome(), Outcome()
    for outcome in (first, second):
        judge.run(outcome, *given, None, tmp_path / "page.html", str(tmp_path / "case"))
    assert (first.status, second.status, second.entries) == (1, 2, [])
    assert "already exists" in second.problems[0].message
    assert compared(tmp_path / "case").entries[0].verdict.cause == "sign"
