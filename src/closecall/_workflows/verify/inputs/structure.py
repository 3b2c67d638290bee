"""What a float tensor's values have in common by design, and a kernel may therefore rely on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

# Calibrated: a sum of rounded terms is this many eps from one. Two such sums are no chance.
_SUM_EPS, _MIN_SUMS = 8, 2
# Derived: eight values are in order by chance once in 40,320.
_MIN_SORTED = 8
# Derived: a matrix of three rows has three pairs that would have to agree by chance.
_MIN_ROWS = 3


@dataclass(frozen=True)
class Structure:
    name: str
    impose: Callable[[Tensor], Tensor]  # on any values. It raises on a shape that cannot have it
    is_of_logits: bool = False  # it takes logits, where the others take values like its own


def structure_of(x: Tensor, eps: float) -> Structure | None:
    """`x` is in float64, and not constant."""
    found = (*_normalised(x, _SUM_EPS * eps), *_of_matrices(x, _SUM_EPS * eps), *_along_rows(x))
    return found[0] if found else None


def _normalised(x: Tensor, slack: float) -> Iterator[Structure]:
    def is_one(sums: Tensor) -> bool:
        is_enough = sums.numel() >= _MIN_SUMS or slack < 1e-4
        return is_enough and bool(((sums - 1).abs() <= max(slack, 1e-5)).all())

    for dim in (each for each in reversed(range(x.ndim)) if x.shape[each] > 1):
        if x.min() >= 0 and is_one(x.sum(dim)):
            is_one_hot = bool((x.amax(dim) == 1).all())
            yield Structure(
                "probabilities", partial(_one_hot if is_one_hot else torch.softmax, dim=dim), True
            )
        elif is_one(x.exp().sum(dim)):
            yield Structure("log-probabilities", partial(torch.log_softmax, dim=dim), True)
        elif is_one(x.square().sum(dim)):
            is_square = x.ndim > 1 and x.shape[-1] == x.shape[-2]
            if is_square and ((x @ x.mT - torch.eye(x.shape[-1])).abs() <= slack).all():
                yield Structure("orthogonal", lambda free: torch.linalg.qr(free).Q)
            yield Structure("of unit norm", partial(_of_unit_norm, dim=dim))


def _of_unit_norm(x: Tensor, dim: int) -> Tensor:
    return x / x.square().sum(dim, keepdim=True).sqrt()


def _one_hot(logits: Tensor, dim: int) -> Tensor:
    return torch.zeros_like(logits).scatter_(dim, logits.argmax(dim, True), 1)


def _of_matrices(x: Tensor, slack: float) -> Iterator[Structure]:
    if x.ndim < 2 or min(x.shape[-2:]) < _MIN_ROWS or not x.isfinite().all():
        return
    is_lower, is_upper = not x.triu(1).any(), not x.tril(-1).any()
    if is_lower or is_upper:
        diagonal = x.diagonal(0, -2, -1)
        fixed = float(diagonal.max()) if diagonal.min() == diagonal.max() else None
        name = "triangular" if fixed is None else f"triangular, with {fixed:g} on its diagonal"
        yield Structure(
            name, partial(_triangular, is_lower=is_lower, is_upper=is_upper, fixed=fixed)
        )
    elif x.shape[-1] == x.shape[-2] and (x - x.mT).abs().max() <= slack * x.abs().max():
        if not torch.linalg.cholesky_ex(x).info.any():
            yield Structure("positive definite", _positive_definite)
        yield Structure("symmetric", lambda free: (free + free.mT) / 2)


def _triangular(x: Tensor, is_lower: bool, is_upper: bool, fixed: float | None) -> Tensor:
    x = x.tril() if is_lower else x
    x = x.triu() if is_upper else x
    if fixed is not None:
        x.diagonal(0, -2, -1).fill_(fixed)
    return x


def _positive_definite(x: Tensor) -> Tensor:
    gram = x @ (x + x.mT * 0).mT / max(x.shape[-1], 1)  # the sum refuses what is not square
    gram = (gram + gram.mT) / 2 + x.square().mean() * torch.eye(x.shape[-1])
    return gram / x.square().mean().sqrt()


def _along_rows(x: Tensor) -> Iterator[Structure]:
    """Rotary tables hold each angle twice: in two halves, or in pairs."""
    if x.ndim == 0 or x.shape[-1] < 4:
        return
    steps = x.diff()
    if not steps.any() or len(x.unique()) <= 2:
        return
    if x.shape[-1] % 2 == 0 and torch.equal(*x.chunk(2, -1)):
        yield Structure(
            "in equal halves", lambda free: torch.cat([free[..., : free.shape[-1] // 2]] * 2, -1)
        )
    if x.shape[-1] % 2 == 0 and x[..., ::2].equal(x[..., 1::2]):
        yield Structure("in equal pairs", lambda free: free[..., 1::2].repeat_interleave(2, -1))
    if x.shape[-1] >= _MIN_SORTED and ((steps >= 0).all() or (steps <= 0).all()):
        yield Structure("sorted", lambda free: free.sort(descending=bool((steps < 0).any())).values)
