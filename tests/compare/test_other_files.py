"""Text tables, ONNX tensors, NumPy values in a .pt file, and formats of under 8 bits."""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import closecall

X = np.random.default_rng(0).standard_normal((12, 8)).astype(np.float32)
ROWS = [[str(value) for value in row] for row in X]


def table(separator=",", rows=ROWS):
    return "".join(separator.join(row) + "\n" for row in rows)


def kinds(outcome):
    assert outcome.problems == []
    return [(entry.verdict.kind, entry.verdict.cause) for entry in outcome.entries]


TABLES = {
    "commas": table(),
    "spaces": table("   "),
    "tabs in UTF-16": table("\t").encode("utf-16"),
    "a spreadsheet": ("Größe;;\n\n" + table(";").replace(".", ",") + ";;;\n").encode("cp1252"),
    "a mark and a header": ("a,b,c,d,e,f,g,h\r\n" + table()).encode("utf-8-sig"),
    "quoted": table(rows=[[f'"{cell}"' for cell in row] for row in ROWS]),
    "a comment": "# seed 0, step 3\n" + table(),
    "pandas": table(rows=[["", *"01234567"], *([str(n), *row] for n, row in enumerate(ROWS))]),
    "one column": "out\n" + table("\n"),
}


@pytest.mark.parametrize("content", TABLES.values(), ids=TABLES)
def test_a_table_holds_its_arrays_values(compared, content):
    Path("x.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    np.save("same.npy", X)
    np.save("negated.npy", -X)
    (entry,) = compared("x.csv", "same.npy").entries
    assert (entry.verdict.kind, entry.dtype) == ("rounding", "float32")
    assert kinds(compared("x.csv", "negated.npy")) == [("bug", "sign")]


@pytest.mark.parametrize(
    ("form", "kind"), [("%.18e", "rounding"), ("%g", "rounding"), ("%.3f", "undecided")]
)
def test_printing_is_never_taken_for_a_fault_and_hides_none(compared, form, kind):
    np.savetxt("x.txt", X, form)
    np.save("x.npy", X)
    np.save("wrong.npy", X * np.where(np.arange(12) == 5, 2, 1).astype(np.float32)[:, None])
    assert kinds(compared("x.txt", "x.npy")) == kinds(compared("x.npy", "x.txt")) == [(kind, None)]
    assert kinds(compared("x.txt", "wrong.npy"))[0][0] == "bug"


def test_a_table_keeps_float64_integers_and_complex_numbers(compared):
    wide = np.random.default_rng(1).standard_normal((12, 8))
    np.savetxt("wide.txt", wide)
    np.save("cast.npy", wide.astype(np.float32).astype(np.float64))
    assert kinds(compared("cast.npy", "wide.txt")) == [("precision-loss", "float32")]
    np.savetxt("ids.txt", np.arange(1000, 1040), "%d")
    np.save("ids.npy", np.arange(1000, 1040))
    assert [(e.verdict.kind, e.dtype) for e in compared("ids.txt", "ids.npy").entries] == [
        ("rounding", "int64")
    ]
    np.savetxt("complex.txt", wide + 1j * X)
    np.save("complex.npy", wide - 1j * X)
    assert kinds(compared("complex.txt", "complex.npy")) == [("bug", "conjugate")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1.5,2.5\n3.5\n", "line 2, has 1 values"),
        ("1.5,,2.5\n", "line 1, column 2, is empty"),
        ("1.5,2.5\ntotal,2.5\n", "line 2, column 1, is 'total'"),
        (",1.5,2.5\n1.5,2.5,3.5\n", "line 1, column 1, is empty"),
        ("#N/A,1.5,2.5\n", "is '#N/A'"),
        ("1.5,(2.5)\n", "is '(2.5)'"),
        ("1,234;5,678\n", "may group thousands"),
        ("0,1,2,3,4,5,6,7\n" + table(), "row of column numbers"),
        ("notes\n", "no rows of numbers"),
    ],
)
def test_a_doubtful_table_is_refused(compared, content, cause):
    Path("x.csv").write_text(content)
    np.save("x.npy", X)
    outcome = compared("x.csv", "x.npy")
    assert (outcome.status, outcome.entries) == (2, [])
    assert cause in outcome.problems[0].message


def test_an_onnx_tensor_is_read_and_a_model_is_not(compared):
    onnx = pytest.importorskip("onnx")
    onnx.save_tensor(onnx.numpy_helper.from_array(-X, "y"), "y.pb")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [])), "model.pb")
    Path("cut.pb").write_bytes(Path("y.pb").read_bytes()[:100])
    np.save("y.npy", X)
    assert kinds(compared("y.pb", "y.npy", dtype="float32")) == [("bug", "sign")]
    assert "TensorProto" in compared("model.pb", "y.npy").problems[0].message
    assert "damaged" in compared("cut.pb", "y.npy").problems[0].message


def test_numpy_values_in_a_pt_file_are_compared(compared):
    for name, sign in (("a.pt", 1), ("b.pt", -1)):
        beside = {"loss": np.float64(0.5), "none": np.zeros(0), "big": X.astype(">f4")}
        torch.save({"out": torch.tensor(X), "grad": np.asfortranarray(sign * X), **beside}, name)
    assert kinds(compared("a.pt", "b.pt")) == [
        ("rounding", None),
        ("bug", "sign"),
        *[("rounding", None)] * 3,
    ]
    torch.save({"out": np.array([1.0, None])}, "objects.pt")
    assert "array of objects" in compared("objects.pt", "b.pt").problems[0].message


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"])
def test_no_difference_under_8_bits_is_rounding(name):
    expected = np.abs(X).astype(getattr(ml_dtypes, name))
    stepped = expected.copy()
    stepped.view(np.uint8)[3, 4] ^= 1
    negated = (-np.abs(X)).astype(expected.dtype)
    assert closecall.compare(expected.copy(), expected).kind == "rounding"
    assert closecall.compare(stepped, expected).kind == "undecided"
    assert closecall.compare(negated, expected).cause == "sign"


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs PyTorch 2.8")
def test_packed_float4_is_unpacked_low_bits_first(compared):
    packed = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file({"x": packed}, "x.safetensors")
    torch.save(packed, "x.pt")
    np.save("x.npy", np.array([[0.5, 1, 6, -6]], np.float32))
    for name in ("x.safetensors", "x.pt"):
        assert kinds(compared(name, "x.npy")) == [("rounding", None)]


def test_a_report_that_cannot_be_written_is_no_verdict(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "closecall", "compare", path, path]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "cannot be written" in line) == (2, True)
    assert subprocess.run(command, stdout=writing, stderr=writing).returncode == 2
    os.close(writing)
