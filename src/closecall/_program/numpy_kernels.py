"""NumPy's kernels, for float64 programs.

There is no wider type to replay those in, and PyTorch's float64 kernel may be the very one
under test.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]
from torch import Tensor

from .ir import Node

_ELEMENTWISE = {
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
}


def _through_numpy(function: Callable[..., Any], *tensors: Tensor, **options: Any) -> Tensor:
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.asarray(function(*(t.numpy() for t in tensors), **options)))


@cache
def _thread_pools() -> Any:
    return ThreadpoolController()


def _product(a: Tensor, b: Tensor) -> Tensor:
    """On one thread: NumPy's idle ones would spin, and slow PyTorch's down severalfold."""
    with _thread_pools().select(internal_api="openblas").limit(limits=1):
        return _through_numpy(np.matmul, a, b)


def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    axes = tuple(dim) if dim and x.ndim else None
    return _through_numpy(np.sum, x, axis=axes, keepdims=keepdim)


def _cumsum(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _through_numpy(np.cumsum, x, axis=dim) if x.ndim else x


def _power(x: Tensor | float, exponent: Tensor | float) -> Tensor:
    if not isinstance(exponent, Tensor) and exponent in (0.5, -0.5):  # -inf has no root
        return _through_numpy(lambda y: np.sqrt(y) ** (2 * exponent), torch.as_tensor(x))
    both = (torch.as_tensor(each, dtype=torch.float64) for each in (x, exponent))
    return _through_numpy(np.power, *both)


_KERNELS: dict[str, Callable[..., Tensor]] = {
    "mm": _product,
    "bmm": _product,
    "pow": _power,
    "rsqrt": partial(_through_numpy, lambda x: 1 / np.sqrt(x)),
    "reciprocal": partial(_through_numpy, np.reciprocal),
    "sum": _sum,
    "cumsum": _cumsum,
    **{op: partial(_through_numpy, getattr(np, name)) for op, name in _ELEMENTWISE.items()},
}


def independent_kernel(node: Node) -> Callable[..., Tensor] | None:
    kernel = _KERNELS.get(node.name)
    if kernel and all(value.dtype is torch.float64 for value in (*node.inputs, *node.results)):
        return kernel
    return None
