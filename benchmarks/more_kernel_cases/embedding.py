"""The gradient of an embedding table, and the mean of each bag of embeddings."""

import torch
import torch.nn.functional as F
from kernel_cases.common import Inputs, gradients, problem
from kernel_cases.machine import BF16, F16, F32, F64, HALVES

PADDING = 3
BAGS = 24

table_gradient = gradients(lambda table, ids: F.embedding(ids, table, PADDING), (0,))


def gradient_by_matmul(grad, table, ids):
    hot = F.one_hot(ids, len(table)) * (ids != PADDING)[:, None]
    return hot.T.to(grad.dtype) @ grad


def gradient_kernel(m, grad, table, ids):
    grad, out = m.spill(grad), torch.zeros_like(table)
    for row in ids.unique().tolist():
        terms = grad[ids == row]
        if m.has("duplicates-overwrite"):
            terms = terms[-1:]
        if m.has("count-saturates"):
            terms = terms[:255]
        if row != PADDING or m.has("padding-row-updated"):
            out[row] = m.sum(terms, 0)[0]
    return out


def bag_means(table, ids, offsets):
    return F.embedding_bag(ids, table, offsets, mode="mean")


def bag_kernel(m, table, ids, offsets):
    ends = [*offsets[1:].tolist(), len(ids) - m.has("last-id-dropped")]
    extra = int(m.has("bag-end-inclusive"))
    bags = [table[ids[a : b + extra]] for a, b in zip(offsets.tolist(), ends, strict=True)]
    return torch.cat([m.div(m.spill(m.sum(bag, 0)), len(bag)) for bag in bags])


# Shapes are (ids, table rows, width).
TABLE = [
    ("embedding_backward", F32, (2048, 48, 32), "normal",
     "padding-row-updated count-saturates bfloat16-intermediate"),
    ("embedding_backward", F64, (600, 48, 24), "rows",
     "duplicates-overwrite float32-accumulator"),
    ("embedding_backward", BF16, (4096, 24, 32), "positive",
     "padding-row-updated count-saturates"),
    ("embedding_bag", F32, (3000, 500, 32), "positive",
     "bag-end-inclusive last-id-dropped float16-intermediate"),
    ("embedding_bag", F16, (3000, 500, 32), "normal",
     "bag-end-inclusive bfloat16-intermediate"),
]  # fmt: skip


def problems(seed):
    for op, dtype, shape, kind, faults in TABLE:
        inputs = Inputs(seed, op, dtype, shape, kind)
        count, rows, width = shape
        table, ids = inputs(rows, width), inputs.indices(count, rows, skew=3)
        if op == "embedding_bag":
            offsets = torch.arange(BAGS) * (count // BAGS) + inputs.indices(BAGS, count // BAGS)
            offsets[0] = 0
            yield problem(inputs, [table, ids, offsets], bag_means, bag_kernel, faults)
        else:
            yield problem(
                inputs,
                [inputs(count, width), table, ids],
                table_gradient,
                gradient_kernel,
                faults,
                correct={"one-hot-matmul": gradient_by_matmul},
                # PyTorch's CPU kernel adds each row straight into the narrow output.
                lossy={"torch": table_gradient} if dtype in HALVES else {},
            )
