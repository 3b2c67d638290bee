"""PyTorch's ONNX exporter, then ONNX Runtime on the CPU with all its graph optimisations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .exporting import Runner, exported

_ONLY_FATAL_LOGS = 4  # errors are raised anyway


def backend(function: Callable[..., Any]) -> Callable[..., Any]:
    return exported(function, _build)


def _build(program: torch.export.ExportedProgram) -> Runner:
    model = torch.onnx.export(program, verbose=False)
    assert model is not None
    model.initialize_inference_session(_session)
    count = len(program.graph_signature.user_outputs)

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        return model(*tensors)[-count:]  # tensors that were written in place come first

    return run


def _session(model: str | bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _ONLY_FATAL_LOGS
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
