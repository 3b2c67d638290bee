"""What a case keeps, and where it may be written."""

import errno
import json
from pathlib import Path

import pytest
import safetensors.numpy
import torch
from torch import nn

import closecall
from closecall._output.cases.folders import check_free, name_for
from closecall._output.cases.storage import read_case
from closecall._program.tensors import to_tensor

X = torch.linspace(-2, 2, 48).reshape(6, 8)
DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
]


def fail(folder):
    return closecall.judge(X.cos(), torch.sin, X, save=folder)


def bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).tolist()


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_comes_back_bit_for_bit(name, tmp_path, run_script):
    x = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    args = x.t(), x[0, 0].clone(), x[:0].clone()
    actual = (torch.zeros(3, 2).to(x.dtype), *args[1:])
    assert closecall.judge(actual, lambda *args: args, args, save=tmp_path).kind == "bug"

    shown = run_script(tmp_path)
    assert (shown.status, "5 of 6 wrong" in shown.output) == (1, True)
    stored = [to_tensor(each, "") for each in read_case(tmp_path).part("observed").values()]
    for found, given in zip((*shown.names["inputs"]("cpu"), *stored), args + actual, strict=True):
        assert (found.dtype, found.shape, bits(found)) == (given.dtype, given.shape, bits(given))


def test_strides_and_aliasing_are_kept_and_the_rest_of_a_buffer_is_not(tmp_path, run_script):
    buffer = torch.arange(100_000.0)
    image = torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    args = buffer[1001:1049:2], buffer[1024:1048], buffer[5000:5001].expand(24), image
    closecall.judge(X, lambda a, b, c, d: (a + b + c).sum() * d, args, save=tmp_path)

    loaded = run_script(tmp_path).names["inputs"]("cpu")
    for found, given in zip(loaded, args, strict=True):
        assert found.equal(given) and found.stride() == given.stride()
        assert found.data_ptr() % 64 == given.data_ptr() % 64
    assert loaded[1].data_ptr() - loaded[0].data_ptr() == 23 * 4
    assert (tmp_path / "inputs.safetensors").stat().st_size < 2000


def test_the_manifest_names_arguments_weights_outputs_and_the_contract(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, 2)

        def forward(self, x, unused, *, options):
            return {"logits": [self.fc(x) * options["scale"]]}

    options = {"scale": 2.0, "cap": float("inf"), 3: (torch.float16, None, 1j, object())}
    actual, args = {"logits": [X[:, :2]]}, (X, [X[0].clone(), "a"])
    precision = closecall.Precision(flush_to_zero=True)
    closecall.judge(actual, Model(), args, {"options": options}, precision=precision, save=tmp_path)

    text = (tmp_path / "case.json").read_text()
    manifest = json.loads(text, parse_constant=pytest.fail)
    assert {each["name"]: each["role"] for each in manifest["inputs"]} == {
        "x": "argument",
        "unused.0": "argument",
        "fc.weight": "weight",
        "fc.bias": "weight",
    }
    assert manifest["call"]["args"] == [{"input": "x"}, {"list": [{"input": "unused_0"}, "a"]}]
    others = [{"dtype": "float16"}, None, {"complex": [0, 1]}, {"object": "object"}]
    assert manifest["call"]["kwargs"]["options"] == {
        "dict": [["scale", 2.0], ["cap", {"float": "inf"}], [3, {"tuple": others}]]
    }
    assert manifest["outputs"] == [{"key": "output_logits_0", "path": ["logits", 0]}]
    assert manifest["contract"]["flush_to_zero"] is True
    assert manifest["versions"]["torch"] == torch.__version__
    assert str(Path(__file__).parent) not in text + (tmp_path / "repro.py").read_text()


def test_a_failure_says_where_its_case_is_and_a_pass_saves_nothing(tmp_path):
    closecall.assert_matches(torch.sin, torch.sin, X, save=tmp_path / "new" / "pass")
    assert not list(tmp_path.iterdir())
    with pytest.raises(AssertionError, match=r"saved: +.*failure"):
        closecall.assert_matches(torch.cos, torch.sin, X, save=str(tmp_path / "new" / "failure"))
    assert [each.name for each in (tmp_path / "new").iterdir()] == ["failure"]


def test_saving_changes_neither_the_verdict_nor_torch(tmp_path):
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        saved = fail(tmp_path).to_dict()
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert saved["evidence"].pop("saved_case") == str(tmp_path)
    assert saved == fail(None).to_dict()
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("full", "already exists"),
        ("full/notes", "already exists"),
        ("full/notes/case", "is a file"),
        ("x" * 300, "no case can be saved"),
        ("nul\0", "no case can be saved"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused_before_any_work(name, said, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes").write_text("mine")
    with pytest.raises(closecall.InputError, match=said):
        closecall.judge(pytest.fail, torch.sin, X, save=tmp_path / name)
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["full", "notes"]
    assert (tmp_path / "full/notes").read_text() == "mine"


@pytest.mark.parametrize("folder", [True, "", b"case", "."])
def test_what_is_no_new_folder_is_refused(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(closecall.InputError, match="folder"):
        check_free(folder)


def test_a_folder_that_is_taken_during_the_work_is_left_alone(tmp_path):
    def kernel(x):
        (tmp_path / "notes").write_text("mine")
        return x.cos()

    verdict = closecall.judge(kernel, torch.sin, X, save=tmp_path)
    assert verdict.kind == "bug"
    assert "already exists" in str(verdict)
    assert [each.name for each in tmp_path.iterdir()] == ["notes"]


def test_a_full_disk_leaves_nothing_and_keeps_the_verdict(tmp_path, monkeypatch):
    save_file = safetensors.numpy.save_file

    def until_full(arrays, path):
        save_file(arrays, path)
        if path.stem == "exact":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", until_full)
    verdict = fail(tmp_path / "case")
    assert verdict.kind == "bug"
    assert "No space left" in verdict.evidence["save_error"]
    assert not list(tmp_path.iterdir())


def test_any_test_id_gives_a_safe_name_of_its_own():
    ids = ["t.py::a[x/y]", "t.py::a[x:y]", "t.py::A[x:y]", "u/t.py::a[x/y]", "::", "..", "CON"]
    ids += ["t.py::" + "é" * 500, "t.py::" + "a" * 500, "t.py::" + "a" * 501, "t.py::\udc80\0"]
    names = list(map(name_for, ids))
    assert len({name.lower() for name in names}) == len(ids)
    assert all(n.isascii() and n.replace("-", "_").replace("_", "").isalnum() for n in names)
    assert max(map(len, names)) < 100
