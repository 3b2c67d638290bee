"""The backward of DLRM's dot interaction: one product with the symmetrised gradient, or two."""

import torch
from kernel_cases.common import Inputs, gradients, problem
from kernel_cases.machine import BF16, F16, F32


def interact(dense, sparse):
    fields = torch.cat([dense[:, None], sparse], 1)
    rows, columns = torch.tril_indices(fields.shape[1], fields.shape[1], -1)
    return torch.cat([dense, torch.bmm(fields, fields.mT)[:, rows, columns]], -1)


def kernel(m, grad, dense, sparse):
    fields = torch.cat([dense[:, None], sparse], 1)
    batch, count, width = fields.shape
    bypass, packed = grad[:, :width], grad[:, width:]
    if m.has("upper-triangle-order"):
        rows, columns = torch.triu_indices(count, count, 1)
    else:
        rows, columns = torch.tril_indices(count, count, -1)
    square = fields.new_zeros(batch, count, count)
    square[:, rows, columns] = packed
    if m.has("last-pair-unread"):
        square[:, -1, -2] = 0
    if m.has("stale-diagonal"):
        square.diagonal(0, 1, 2)[1:] = square[:-1, :, 0]
    terms = [square] if m.has("not-symmetrised") else [square, square.mT]
    terms = [sum(terms)] if m.fused else terms
    product = m.store(sum(m.store(m.matmul(term, fields)) for term in terms))
    return product[:, 0] + (0 if m.has("bypass-forgotten") else bypass), product[:, 1:]


TABLE = [
    (F32, (20, 26, 32), "normal", "undeclared-tf32 last-pair-unread bfloat16-operands"),
    (F16, (17, 26, 48), "rows", "bfloat16-operands stale-diagonal last-pair-unread"),
    (BF16, (12, 39, 40), "heavy", "upper-triangle-order bypass-forgotten"),
    (BF16, (50, 9, 16), "tiny", "not-symmetrised one-wrong-element"),
]


def problems(seed):
    for dtype, (batch, tables, width), kind, faults in TABLE:
        inputs = Inputs(seed, "dot_interaction_backward", dtype, (batch, tables, width), kind)
        grad = inputs.normal(batch, width + tables * (tables + 1) // 2)
        args = [grad, inputs(batch, width), inputs(batch, tables, width)]
        yield problem(inputs, args, gradients(interact, (0, 1)), kernel, faults)
