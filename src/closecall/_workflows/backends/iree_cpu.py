"""IREE's own PyTorch importer, its compiler for this CPU, and its runtime."""

import io
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._arrays.convert import to_numpy
from ..._program.tensors import to_tensor
from .exporting import Runner, exported

_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
)


def backend(function: Callable[..., Any]) -> Callable[..., Any]:
    return exported(function, _build)


def _build(program: torch.export.ExportedProgram) -> Runner:
    from iree import runtime
    from iree.turbine import aot

    try:
        binary = _compile(program.run_decompositions(aot.current_aot_decompositions()))
    except RuntimeError:  # IREE lacks many ops, such as diff, that PyTorch can write in others
        core = program.run_decompositions()
        binary = _compile(core.run_decompositions(aot.current_aot_decompositions()))
    config = runtime.Config("local-sync")
    module = runtime.VmModule.copy_buffer(config.vm_instance, binary)
    main = runtime.load_vm_module(module, config).main

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        results = main(*(to_numpy(tensor, "an argument") for tensor in tensors))
        results = results if isinstance(results, list | tuple) else [results]
        return [to_tensor(each.to_host().copy(), "IREE's result") for each in results]

    return run


def _compile(program: torch.export.ExportedProgram) -> Any:
    """In a process of its own, so that a crash of the compiler is only an error."""
    from iree import compiler
    from iree.turbine import aot

    bytecode = io.BytesIO()
    aot.export(program).mlir_module.write_bytecode(bytecode)
    try:
        return compiler.compile_str(bytecode.getvalue(), input_type="torch", extra_args=_FLAGS)
    except compiler.CompilerToolError as error:
        found = re.search(r"error: (.*)", str(error))
        raise RuntimeError(found[1] if found else "iree-compile crashed") from None
