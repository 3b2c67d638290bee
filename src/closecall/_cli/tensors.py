"""Files as the tensors that a PyTorch reference takes."""

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._arrays.convert import Array
from .._arrays.io import files
from .._core.errors import InputError
from .._core.progress import Progress
from .._program.tensors import to_tensor


def load(path: Path) -> files.Saved:
    with Progress(f"opening {path}"):
        return files.load(path, read_pt)


def read_pt(path: Path, device: str = "cpu") -> Any:
    """Strides, aliasing and requires_grad come back as they were saved."""
    try:
        with (
            path.open("rb") as file,  # given a path, torch.load would go by its suffix
            warnings.catch_warnings(action="ignore"),
            # What topk, sort, svd and the like return: tuples with names, and no code.
            torch.serialization.safe_globals(list(torch.return_types.all_return_types)),
        ):
            return torch.load(file, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        # torch's own message advises weights_only=False, which is not on offer here.
        named = re.search(r"GLOBAL (\S+)", str(error))
        if not named:
            raise InputError(
                f"{path} cannot be read without running it as a pickle; if it is not damaged,"
                " save it again with torch.save and its default pickle_protocol"
            ) from None
        advice = "save only tensors, numbers and strings, in plain lists, tuples and dicts"
        if named[1].startswith("numpy."):
            advice = "convert NumPy's arrays and numbers with torch.as_tensor, or use np.savez"
        raise InputError(
            f"{path} holds a Python object ({named[1]}), and unpickling it could run code; {advice}"
        ) from None


def as_tensor(array: Array, name: str) -> torch.Tensor:
    """Column-major order is kept, since a kernel's arithmetic may depend on the layout."""
    if np.isfortran(array):
        return to_tensor(array.T, name).permute(*reversed(range(array.ndim)))
    return to_tensor(array, name)
