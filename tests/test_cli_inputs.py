"""How `closecall judge` finds the reference, and fits real files to it."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import forget_modules
from safetensors.torch import save_file

from closecall._cli import judge
from closecall._output.results.outcome import Outcome

X, W = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(0))
AFFINE = "def f(x, w, /, scale=1.0, *, shift=0): return (x - 2 * w) * scale + shift"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Judge in this process. Importing a reference changes what a process of its own may."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["closecall", "judge"])
    torch.save(X, "x.pt")

    def run(source, actual, inputs="x.pt", reference="ref.py:f"):
        file = judge.split_reference(reference)[0]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source, encoding="utf-8")
        if not isinstance(actual, str):
            torch.save(actual, actual := "out.pt")
        judge.run(outcome := Outcome(), Path(actual), reference, inputs and Path(inputs), None)
        (result,) = outcome.problems or outcome.entries
        return result.message if outcome.problems else result.verdict.kind

    yield run
    forget_modules(tmp_path)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("in.pt", lambda path: torch.save((X, W, 0.5), path)),
        ("in.pt", lambda path: torch.save([X, W / 1, 0.5], path)),
        ("in.pt", lambda path: torch.save({"scale": 0.5, "w": W, "x": X}, path)),
        ("in.pt", lambda path: torch.save({"args": (X, W), "kwargs": {"scale": 0.5}}, path)),
        ("in.npz", lambda path: np.savez(path, X, W, 0.5)),
        ("in.npz", lambda path: np.savez(path, X, W, scale=0.5)),
        ("in.npz", lambda path: np.savez(path, w=W, x=X, scale=0.5, shift=0)),
        ("in.st", lambda path: save_file({"1": W + 0, "0": X + 0, "2": torch.tensor(0.5)}, path)),
    ],
)
def test_inputs_go_by_position_or_by_name(run, name, write):
    write(name)
    assert run(AFFINE, (X - 2 * W) * 0.5, name) == "rounding"


def test_position_10_comes_after_position_9(run):
    save_file({f"arr_{n}": X * n for n in range(12)}, "many.safetensors")
    source = "def f(*xs): return [xs[1] * n for n in range(12)]"
    assert run(source, "many.safetensors", "many.safetensors") == "rounding"


def test_a_lone_array_needs_no_matching_name(run):
    save_file({"tensor": X.bfloat16()}, "in.safetensors")
    save_file({"out": X.bfloat16().exp()}, "out.safetensors")
    for source in ("def f(x): return {'y': x.exp()}", "from torch import exp as f"):
        assert run(source, "out.safetensors", "in.safetensors") == "rounding"


def test_scalars_in_an_npz_are_python_values_again(run):
    np.savez("in.npz", x=np.asfortranarray(X), dim=-1, keep=True, mode="sum", gain=np.float32(2))
    source = """def f(x, dim, keep, mode, gain):
        assert (dim, keep, mode, gain.ndim, x.stride()) == (-1, True, "sum", 0, (1, 8))
        return x.sum(dim, keep)"""
    assert run(source, X.sum(-1, True), "in.npz") == "rounding"


def test_a_pt_file_keeps_strides_aliases_and_dtypes(run):
    base = X.bfloat16()
    torch.save((base.T, base[2:, ::2], W.clone().requires_grad_(), None), "in.pt")
    source = """def f(a, b, c, d):
        assert (a.stride(), b.stride(), b.storage_offset()) == ((1, 16), (16, 2), 32)
        assert c.requires_grad and d is None and a.itemsize == 2
        a.neg_()
        return b"""
    assert run(source, -base[2:, ::2], "in.pt") == "rounding"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": X, "b": W}, "in.pt holds 'a', 'b', but the reference takes (x, w, scale=...,"),
        ({"x": X, "w": W, "scael": 2}, "unexpected keyword argument 'scael'"),
        (X, "holds 1 unnamed value, but"),
        ({}, "holds nothing"),
        ({"arr_0": X, "arr_2": W}, "must run from 0 with no gap"),
    ],
)
def test_inputs_that_do_not_fit_are_not_guessed_at(run, content, message):
    torch.save(content, "in.pt")
    assert message in run(AFFINE, X, "in.pt")


def test_inputs_may_be_left_out_only_if_none_are_needed(run):
    assert run("import torch\nf = lambda: torch.ones(3) / 3", torch.ones(3) / 3, None) == "rounding"
    assert "--inputs FILE" in run(AFFINE, X, None)


def test_outputs_whose_order_was_lost_pair_by_shape_or_not_at_all(run):
    save_file({"out": X * 2, "lse": X.logsumexp(-1)}, "out.st")
    assert run("def f(x): return x * 2, x.logsumexp(-1)", "out.st") == "rounding"
    save_file({"sin": X.sin(), "cos": X.cos()}, "out.st")
    assert run("def f(x): return {'sin': x.sin(), 'cos': x.cos()}", "out.st") == "rounding"
    assert "does not keep the order" in run("def f(x): return x.sin(), x.cos()", "out.st")


def test_the_named_tuple_of_a_torch_op_can_be_saved_as_it_is(run):
    assert run("def f(x): return x.topk(3)", X.topk(3)) == "rounding"


def test_raw_bits_are_not_called_a_bug(run):
    np.save("bits.npy", X.bfloat16().view(torch.uint16))
    assert "raw bits" in run("def f(x): return x.bfloat16()", "bits.npy")
    np.save("signs.npy", X.sign().short())
    assert run("def f(x): return x.sign().short()", "signs.npy") == "rounding"


@pytest.mark.parametrize(
    ("actual", "message"),
    [({}, "out.pt holds no arrays"), ({"y": X, "note": "ok"}, "'note' in out.pt holds a str")],
)
def test_an_output_that_is_not_numbers_is_named(run, actual, message):
    assert message in run("def f(x): return x", actual)


def test_a_drive_letter_stays_with_its_path():
    file = r"C:\work\ref.py"
    assert judge.split_reference(f"{file}:net.head") == (Path(file), "net.head")
    assert judge.split_reference("ref.py::f") == (Path("ref.py"), "f")


def test_a_module_instance_takes_the_names_of_its_forward(run):
    torch.save({"input": X}, "in.pt")
    source = "from torch import nn\nnet = nn.ModuleDict({'head': nn.Softmax(-1)})"
    assert run(source, X.softmax(-1), "in.pt", "ref.py:net.head") == "rounding"


@pytest.mark.parametrize(
    ("file", "source", "beside"),
    [
        ("my refs/ref-v2.py", "from beside import GAIN", []),
        ("my_ops/ref.py", "from .beside import GAIN", ["__init__.py"]),
        ("project/ref.py", "from project.beside import GAIN", []),
        ("refs/random.py", "import random; GAIN = random.randint(3, 3)", []),
        (
            "refs/ref.py",
            "\ufeffimport argparse\r\nargparse.ArgumentParser().parse_args(); GAIN = 3",
            [],
        ),
    ],
)
def test_a_reference_imports_as_its_author_expects(run, file, source, beside):
    Path(file).parent.mkdir()
    for name in ("beside.py", *beside):
        Path(file).with_name(name).write_text("GAIN = 3")
    source += "\ndef f(x): return x * GAIN\nif __name__ == '__main__': raise RuntimeError"
    assert run(source, X * 3, reference=f"{file}:f") == "rounding"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nimport absent", "ModuleNotFoundError: No module named 'absent' (line 2)"),
        ("def f(:", "ref.py cannot be imported: SyntaxError"),
        ("raise SystemExit(0)", "it exits (line 1)"),
        ("g = 1", "does not define 'f'"),
        ("f = 1", "not a function or Module"),
        ("class f: pass", "is a class; name an instance"),
        ("def f(x): raise KeyError('lost')", "the reference raised KeyError: 'lost'"),
        ("def f(x): raise SystemExit(0)", "the reference called sys.exit(0)"),
    ],
)
def test_an_unusable_reference_gets_one_line(run, source, message):
    answer = run(source, X)
    assert message in answer
    assert "\n" not in answer
