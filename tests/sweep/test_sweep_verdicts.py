"""One sample at a time, in this process."""

import json
import os
import sys
from dataclasses import asdict

import pytest
import torch
from command_line import InlineWorker
from sweep_tools import backend

from closecall._output.results.outcome import parse_verdict
from closecall._workflows.sweep.entries import entry_of
from closecall._workflows.sweep.plan import SampleId, Target
from closecall._workflows.sweep.worker import samples, serve
from closecall._workflows.sweep.worker.large_samples import _BUILDERS
from closecall._workflows.sweep.worker.system import LoadedBackend
from closecall._workflows.workers.processes import Service

pytestmark = pytest.mark.filterwarnings("ignore")


def worker_for(target):
    return InlineWorker(Service(serve.__name__, json.dumps(asdict(target)), target.device), ".")


def checked(name, sample):
    target = Target("cpu", name and backend(name), "auto", 60)
    return target, worker_for(target).ask({"ask": "check", "sample": sample})


def entry(name, text):
    sample = SampleId.parse(text)
    target, reply = checked(name, sample)
    return entry_of(reply, sample, sample.op, target).to_dict()


def test_a_lost_tail_shows_only_in_a_large_sample():
    assert entry("tail_lost", "mm/float32/0")["kind"] == "rounding"
    found = entry("tail_lost", "matmul/float32/over-tile")
    assert (found["kind"], found["suspects"], found["shared_with_cpu"]) == ("bug", ["mm"], False)


def test_the_backward_runs_through_the_back_end():
    assert entry("wrong_backward", "sigmoid/float32/0")["kind"] == "rounding"
    found = entry("wrong_backward", "sigmoid/float32/0/backward")
    assert (found["kind"], found["cause"]) == ("bug", "scale")
    assert found["suspects"] == ["sigmoid_backward"]
    assert entry("sound", "sigmoid/float32/0/backward")["kind"] == "rounding"


def test_a_wrong_formula_of_pytorch_is_found_and_is_not_the_back_ends(monkeypatch):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, grad):
            return grad * 2 * context.saved_tensors[0] ** 2

    monkeypatch.setattr(samples._OPS["sin"], "op", Cube.apply)
    found = entry("sound", "sin/float64/0/backward")
    assert (found["kind"], found["shared_with_cpu"]) == ("bug", True)
    assert entry(None, "sin/float64/0/backward")["shared_with_cpu"] is False


def test_a_missing_kernel_is_traced_to_its_primitive():
    found = entry("no_softmax", "nn.functional.softmin/float32/0")
    assert (found["kind"], found["suspects"]) == ("unsupported", ["_softmax"])


def test_sound_primitives_are_cleared():
    found = entry("scales_outputs", "nn.functional.triplet_margin_loss/float32/0")
    assert found["kind"] != "rounding"
    assert len(found["primitives"]) > 3 and found["suspects"] == []


def test_a_narrower_output_is_not_rounding():
    found = entry("narrow_output", "sin/float32/0")
    assert (found["kind"], found["cause"]) == ("precision-loss", "float16")


def test_a_tolerance_is_derived_only_where_the_default_would_fail():
    assert entry("sound", "sum/float32/long")["tolerance"] is None
    found = entry("plain_loop", "sum/float32/long")
    assert found["kind"] == "rounding" and 1.3e-6 < found["tolerance"]["detects"] < 1e-3


@pytest.mark.parametrize(
    ("sample", "reason"),
    [("empty_like/float32/0", "uninitialised"), ("jiterator_unary/float32/0", "cannot run it")],
)
def test_a_sample_with_no_answer_is_left_out(sample, reason):
    assert reason in checked(None, SampleId.parse(sample))[1]["left_out"]


@pytest.mark.parametrize("op", _BUILDERS)
def test_each_large_sample_fits_its_op(op):
    call = samples.make(SampleId(op, "float32", "under-tile", False)).call()
    outputs, _ = call.run(op)
    assert outputs and all(output.isfinite().all() for output in outputs.values())


def test_a_gradient_that_assumes_symmetry_is_checked_on_symmetric_matrices():
    assert entry(None, "linalg.eigh/float64/4/backward")["kind"] == "rounding"


@pytest.mark.parametrize(
    "sample", ["corrcoef/bfloat16/long", "cov/bfloat16/under-tile", "native_batch_norm/float16/3"]
)
def test_a_stored_mean_is_not_taken_for_a_fault(sample):
    assert entry(None, sample)["kind"] == "rounding"


def test_a_backward_that_writes_to_its_incoming_gradient_does_not_change_the_reference():
    found = entry("doubles_in_place", "sin/float32/0/backward")
    assert (found["kind"], found["suspects"]) == ("bug", ["sin's backward"])


def test_a_backward_that_was_compiled_with_its_forward_is_not_compiled_again():
    assert entry("ahead_of_time", "exp/float32/0/backward")["kind"] == "rounding"


def test_a_kernel_may_change_only_the_arguments_that_pytorch_does():
    assert entry("overwrites", "tanh/float32/0")["cause"] == "in-place"
    assert entry("sound", "nn.functional.batch_norm/float32/0")["kind"] == "rounding"


def test_other_random_numbers_excuse_only_the_values():
    assert "random" in checked("other_draws", SampleId.parse("bernoulli/float32/3"))[1]["left_out"]
    found = entry("other_draws", "randn_like/float32/1")
    assert found["cause"] == "non-finite" and "worst:     nan" in str(parse_verdict(found))


def test_an_override_of_a_cpu_kernel_is_not_its_own_reference(tmp_path):
    (port := tmp_path / "port.py").write_text(
        "import torch\nlibrary = torch.library.Library('aten', 'IMPL')\n"
        "library.impl('tanh', torch.sigmoid, 'CPU')\nbackend = lambda function: function\n"
    )
    worker = worker_for(Target("cpu", f"{port}:backend", "auto", 60))
    reply = worker.ask({"ask": "check", "sample": SampleId.parse("tanh/float32/0")})
    assert (reply["verdict"]["kind"], reply["shared"]) == ("bug", False)
    assert torch.zeros(1).tanh() == 0


def test_an_edited_back_end_is_another_build(tmp_path):
    def build(factor):
        (port := tmp_path / "edited.py").write_text(
            "class Port:\n    def __call__(self, function):\n"
            f"        return lambda *x: function(*x) * {factor}\nbackend = Port()\n"
        )
        os.utime(port, (factor, factor))
        sys.modules.pop("edited", None)
        return LoadedBackend.of(f"{port}:backend").build

    build(1)  # whatever else a first import brings
    assert build(1) == build(1) != build(2)
