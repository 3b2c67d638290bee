"""Unusable input gets one message that names the cause."""

import subprocess
import sys

import pytest
import torch

from closecall import InputError, assert_matches, judge

X = torch.linspace(-1, 1, 8)


def broken(x):
    raise KeyError("no such layer")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reference": broken}, "reference.*no such layer"),
        ({"actual": broken}, "actual.*no such layer"),
        ({"reference": X.exp()}, "closecall.compare"),
        ({"reference": lambda x: None}, "reference"),
        ({"actual": lambda x: None}, "actual returned no tensor"),
        ({"actual": None}, "actual"),
        ({"actual": "output.npy"}, "actual"),
        ({"actual": X.to("meta")}, "meta"),
        ({"args": ()}, "reference"),
        ({"args": {"input": X}}, "kwargs"),
        ({"kwargs": [1]}, "kwargs"),
        ({"precision": "fp32"}, "unknown precision 'fp32'.*strict"),
        ({"precision": torch.float32}, "precision"),
        ({"seed": -1}, "seed"),
        ({"seed": 0.5}, "seed"),
    ],
)
@pytest.mark.parametrize("function", [judge, assert_matches])
def test_the_message_names_the_cause(function, changes, message):
    with pytest.raises(InputError, match=message):
        function(**{"actual": X.exp(), "reference": torch.exp, "args": X} | changes)


@pytest.mark.parametrize("detect", [0, -0.1, "1%", float("nan")])
def test_detect_must_be_positive(detect):
    with pytest.raises(InputError, match="detect"):
        assert_matches(X.exp(), torch.exp, X, detect=detect)


def test_without_torch():
    code = "import sys; sys.modules['torch'] = None; import closecall; closecall.judge([1.0], abs)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "InputError: judging needs PyTorch" in run.stderr
