"""Eigenvectors and singular vectors are fixed only up to a sign or a phase.

A replay takes the one that the reference had, so that its outputs can be compared.
"""

from typing import Any

import torch
from torch import Tensor

from .ir import Node


def _align_phases(node: Node, results: list[Any]) -> list[Any]:
    recorded = [r.cpu().to(x.dtype) for r, x in zip(node.recorded, results, strict=True)]
    if node.name == "_linalg_svd":
        left, values, right = results
        if not left.numel() or not right.numel():
            return results
        rank = values.shape[-1]
        left_phase, right_phase = _phase(left, recorded[0]), _phase(right.mH, recorded[2].mH)
        right_phase[..., :rank] = left_phase[..., :rank]
        return [left * left_phase, values, right * right_phase.mH]
    values, vectors = results
    if node.name == "linalg_eig" and values.numel():  # its order is free too
        order = (recorded[0].unsqueeze(-1) - values.unsqueeze(-2)).abs().argmin(-1)
        values = values.gather(-1, order)
        vectors = vectors.gather(-1, order.unsqueeze(-2).expand_as(vectors))
    return [values, vectors * _phase(vectors, recorded[1]) if vectors.numel() else vectors]


def _phase(columns: Tensor, wanted: Tensor) -> Tensor:
    overlap = (columns.conj() * wanted).sum(-2, keepdim=True).sgn()
    return torch.where(overlap == 0, 1, overlap)
