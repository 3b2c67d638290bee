"""What only some commands and files need."""

from importlib import import_module

from .._errors import InputError, describe


def require_torch(purpose: str) -> None:
    try:
        import_module("torch")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            reason = "is not installed: pip install torch"
        else:
            reason = f"cannot be imported ({describe(error)})"
        raise InputError(f"{purpose} needs PyTorch, which {reason}") from error
