"""Stand-ins for the names that NumPy's arrays and numbers are pickled under.

NumPy's own functions would build an array of object pointers from a file's bytes. These take
only numbers and strings.
"""

import re
from typing import Any

import numpy as np


class NotNumbers(Exception):
    """The pickled array holds objects or records."""


class _PickledDtype:
    def __init__(self, code: object, *_: object) -> None:
        if not isinstance(code, str) or not re.fullmatch(r"[biufcUS]\d+", code):
            raise NotNumbers
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _PickledArray(np.ndarray[Any, Any]):
    def __new__(cls, *_: object) -> "_PickledArray":
        return np.empty(0).view(cls)

    def __setstate__(self, state: Any) -> None:
        version, shape, pickled, is_fortran, data = state
        super().__setstate__((version, shape, pickled.dtype, is_fortran, data))


def _scalar(pickled: _PickledDtype, data: bytes) -> Any:
    return np.frombuffer(data, pickled.dtype)[0]


def _no_bytes() -> bytes:
    """The data of an empty array."""
    return b""


STAND_INS: list[tuple[Any, str]] = [
    (_PickledDtype, "numpy.dtype"),
    (_PickledArray, "numpy.ndarray"),
    (_no_bytes, "builtins.bytes"),
    # NumPy 2 renamed the package.
    *((_PickledArray, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
