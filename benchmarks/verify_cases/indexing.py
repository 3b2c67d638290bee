"""Segments, sparse matrices and gathers."""

import torch
import torch.nn.functional as F
from torch import arange, inf, rand, randint, randn, tensor

from .kit import case, custom


def bags(table, ids, offsets):
    return F.embedding_bag(ids, table, offsets, mode="mean")


def bags_in(*offsets):
    return lambda: (randn(30, 8), randint(30, (22,)), tensor(offsets))


def bag_sums(table, ids, offsets):
    ends = [*offsets.tolist()[1:], len(ids)]
    rows = [table[ids[a:b]] for a, b in zip(offsets.tolist(), ends, strict=True)]
    return torch.stack([r.flip(0).sum(0) for r in rows]), tensor([[len(r)] for r in rows])


@case(bags, bags_in(0, 4, 4, 15))
def bag_mean_by_slices(table, ids, offsets):
    """Offsets start at zero and never fall."""
    sums, counts = bag_sums(table, ids, offsets)
    return sums / counts.clamp(min=1)


@case(bags, bags_in(0, 4, 9, 15), bags_in(0, 4, 4, 15))
def bag_mean_divides_by_an_empty_bag(table, ids, offsets):
    """Two equal offsets give NaN."""
    return torch.div(*bag_sums(table, ids, offsets))


def segment_max(x, ids, count):
    return x.new_full((count,), -inf).scatter_reduce(0, ids, x, "amax")


def segments_in(ordered=False, shift=0):
    return lambda: (randn(40) + shift, (arange(40) // 8) if ordered else torch.randperm(40) % 5, 5)


@case(segment_max, segments_in())
def segment_max_by_masking(x, ids, count):
    """The count bounds the ids."""
    own = x[: len(ids)].where(ids == arange(count)[:, None], -inf)
    return F.pad(own, (0, 1), value=-inf).amax(1)


@case(segment_max, segments_in(), segments_in(shift=-5))
def segment_max_compares_bits_as_integers(x, ids, count):
    """The integer atomic orders negative floats backwards."""
    start = torch.full((count,), -(2**31), dtype=torch.int32)
    top = start.scatter_reduce(0, ids, x.contiguous().view(torch.int32), "amax")
    return top.view(torch.float32).masked_fill(top == start, -inf)


def edge_softmax(x, ids, count):
    e = (x - segment_max(x, ids, count)[ids]).exp()
    return e / e.new_zeros(count).index_add(0, ids, e)[ids]


@case(edge_softmax, segments_in())
def edge_softmax_node_by_node(x, ids, count):
    """Ids in any order."""
    out = torch.zeros_like(x)
    for node in ids.unique():
        out[ids == node] = x[ids == node].softmax(0)
    return out


@case(edge_softmax, segments_in(True), segments_in())
def edge_softmax_assumes_sorted_edges(x, ids, count):
    """Each run of equal ids is normalised alone."""
    return edge_softmax(x, ids.unique_consecutive(return_inverse=True)[1], len(ids))


def csr(values, columns, pointers, x):
    rows = arange(len(pointers) - 1).repeat_interleave(pointers.diff())
    dense = x.new_zeros(len(pointers) - 1, len(x))
    return dense.index_put((rows, columns), values, accumulate=True) @ x


def csr_in(*sizes):
    def build():
        columns = torch.cat([torch.randperm(50)[:n].sort().values for n in sizes])
        return randn(len(columns)), columns, tensor([0, *sizes]).cumsum(0), randn(50, 6)

    return build


def csr_rows(values, columns, pointers, x, most):
    spans = [slice(a, min(b, a + most)) for a, b in pointers.unfold(0, 2, 1).tolist()]
    return torch.stack([values[s] @ x[columns[s]] for s in spans])


@case(csr, csr_in(3, 0, 12, 7))
def csr_product_by_rows(values, columns, pointers, x):
    """Row pointers end at the number of entries."""
    return csr_rows(values, columns, pointers, x, len(values))


@case(csr, csr_in(3, 9, 12, 7), csr_in(3, 45, 12, 7))
def csr_product_gives_each_row_one_warp(values, columns, pointers, x):
    """Entries past the first 32 of a row are lost."""
    return csr_rows(values, columns, pointers, x, 32)


def lookup(table, ids):
    return F.embedding(ids, table, padding_idx=0)


def lookup_in(low):
    return lambda: (randn(12, 8, requires_grad=True), (arange(30) * 7 % (12 - low) + low))


def lookup_with(table, ids, first):
    def backward(grad, table, ids):
        hits = (ids.flatten() == arange(len(table))[:, None]) & (ids.flatten() >= first)
        return hits.to(grad.dtype) @ grad.reshape(-1, table.shape[1]), None

    return custom(lambda table, ids: table[ids], backward)(table, ids)


@case(lookup, lookup_in(0))
def lookup_gradient_as_a_product(table, ids):
    """Repeated ids, and a padding row with no gradient."""
    return lookup_with(table, ids, 1)


@case(lookup, lookup_in(1), lookup_in(0))
def lookup_gradient_trains_the_padding_row(table, ids):
    """Shows when the padding id occurs."""
    return lookup_with(table, ids, 0)


def last_token(x, lengths):
    return x[arange(len(x)), lengths - 1]


@case(last_token, lambda: (randn(4, 10, 8).bfloat16(), tensor([3, 10, 1, 7])))
def last_token_by_flat_offset(x, lengths):
    """Lengths run from one to the padded size."""
    return x.flatten(0, 1)[arange(len(x)) * x.shape[1] + lengths - 1]


@case(
    last_token,
    lambda: (randn(4, 10, 8), tensor([3, 10, 1, 7])),
    lambda: (randn(4, 10, 8), tensor([3, 6, 1, 7])),
)
def last_token_takes_the_longest_for_the_pitch(x, lengths):
    """Wrong when the batch is padded past its longest sequence."""
    return x.flatten(0, 1)[arange(len(x)) * lengths.max() + lengths - 1]


def compacted(x, keep):
    return x[keep]


def compact_in(n):
    return lambda: (randn(n, 4), rand(n) < 0.5)


@case(compacted, compact_in(50))
def compaction_by_a_stable_sort(x, keep):
    """The output size depends on the mask."""
    return x[(~keep).byte().argsort(stable=True)[: keep.sum()]]


@case(compacted, compact_in(100), compact_in(200))
def compaction_offsets_by_the_previous_block_only(x, keep):
    """Block counts are shifted but not summed."""
    out, start = torch.zeros_like(x[keep]), 0
    for part, mask in zip(x.split(64), keep.split(64), strict=True):
        out[start : start + mask.sum()] = part[mask]
        start = int(mask.sum())
    return out


def histogram(weights, bins, count):
    return weights.new_zeros(count).index_add(0, bins, weights)


@case(histogram, lambda: (rand(200).half(), randint(10, (200,)), 10))
def histogram_in_private_copies(weights, bins, count):
    """Each block fills its own float32 copy."""
    pairs = zip(weights.float().split(64), bins.split(64), strict=True)
    return sum(histogram(w, b, count) for w, b in pairs).to(weights.dtype)


def overlap(a, b):
    size = (a[:, None, 2:].minimum(b[:, 2:]) - a[:, None, :2].maximum(b[:, :2])).clamp(min=0)
    areas = (a[:, 2:] - a[:, :2]).prod(1)[:, None] + (b[:, 2:] - b[:, :2]).prod(1)
    return size.prod(-1) / (areas - size.prod(-1))


def boxes(spread):
    def some(n):
        corner = rand(n, 2) * spread
        return torch.cat([corner, corner + 1 + rand(n, 2)], 1)

    return lambda: (some(7), some(9))


def overlap_by_axis(a, b, clip):
    (x0, y0, x1, y1), (u0, v0, u1, v1) = a.t()[..., None], b.t()
    w, h = x1.minimum(u1) - x0.maximum(u0), y1.minimum(v1) - y0.maximum(v0)
    both = (clip(w) * clip(h)).relu()
    return both * ((x1 - x0) * (y1 - y0) - both + (u1 - u0) * (v1 - v0)).reciprocal()


@case(overlap, boxes(3))
def box_overlap_by_axis(a, b):
    """Four columns, with the far corner beyond the near one."""
    return overlap_by_axis(a, b, torch.relu)


@case(overlap, boxes(1), boxes(5))
def box_overlap_clamps_only_the_area(a, b):
    """Two negative extents give a positive area."""
    return overlap_by_axis(a, b, torch.clone)
