"""The one module that names PyTorch's private APIs."""

import sys


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") or hasattr(function, "_orig_mod")


def has_inductor_run() -> bool:
    return "torch._inductor.compile_fx" in sys.modules
