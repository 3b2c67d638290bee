import sys

import pytest
import torch

from closecall import InputError
from closecall._workflows.backends import resolve

LAYER = torch.nn.Linear(2, 2)


@pytest.mark.parametrize(
    "given", [LAYER, torch.relu, lambda x: LAYER(x), lambda x, y: x + y, "cpu", "cuda:0", 3]
)
def test_what_is_no_back_end(given):
    assert resolve(given) is None


def test_functions_that_return_callables_are_back_ends():
    assert resolve(torch.compile).name == "inductor"
    assert resolve(torch.fx.symbolic_trace).name == "symbolic_trace"
    assert resolve("torch.fx:symbolic_trace").compile is torch.fx.symbolic_trace


def test_a_back_end_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file := tmp_path / "own_compiler.py").write_text("def plain(function):\n    return function\n")
    arguments = list(sys.argv)
    assert resolve(f"{file}:plain").compile(LAYER) is LAYER
    assert sys.argv == arguments
    with pytest.raises(InputError, match="did you mean 'plain'"):
        resolve(f"{file}:plane")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("onnx", "did you mean 'onnxruntime'"),
        ("absent.py:compile", "absent.py is not a file"),
        ("absent_package:compile", "absent_package cannot be imported"),
    ],
)
def test_a_wrong_name(name, message):
    with pytest.raises(InputError, match=message):
        resolve(name)


@pytest.mark.parametrize(("name", "module"), [("iree", "iree.compiler"), ("onnxruntime", "onnx")])
def test_a_missing_extra_is_named(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"needs {module}.*pip install '.\[{name}\]'"):
        resolve(name)
