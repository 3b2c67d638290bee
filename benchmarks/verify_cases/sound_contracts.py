"""Correct kernels with constrained inputs, state, written arguments or their own gradients."""

import itertools

import torch
import torch.nn.functional as F

from .kit import case, custom, normal, uniform

HALF, BRAIN = torch.float16, torch.bfloat16
_tables, _scratch, _packed, _tiles = {}, {}, {}, {}


def prefix_sum(x, lengths):
    return x.where(torch.arange(x.shape[1]) < lengths[:, None], 0).sum(1)


@case(prefix_sum, lambda: (torch.randn(6, 24), torch.tensor([5, 24, 0, 13, 2, 19])))
def sums_that_trust_their_lengths(x, lengths):
    """Lengths are never negative."""
    return torch.stack([row[:n].sum() for row, n in zip(x, lengths.tolist(), strict=True)])


def segment_sums(x, offsets):
    bounds = offsets.tolist()
    return torch.stack([x[a:b].sum(0) for a, b in itertools.pairwise(bounds)])


@case(segment_sums, lambda: (torch.randn(30, 8), torch.tensor([0, 4, 4, 17, 30])))
def segments_by_binary_search(x, offsets):
    """Offsets are sorted."""
    owner = torch.bucketize(torch.arange(len(x)), offsets, right=True)
    return x.new_zeros(len(offsets) + 1, *x.shape[1:]).index_add_(0, owner, x)[1:-1]


@case(lambda x, order: x[order.argsort()], lambda: (torch.randn(16, 8).half(), torch.randperm(16)))
def unpermute_by_scattering(x, order):
    """The order is a permutation."""
    return x.new_empty(len(order), *x.shape[1:]).index_copy_(0, order, x[: len(order)])


@case(torch.bucketize, lambda: (torch.randn(8, 16), torch.randn(12).sort().values))
def buckets_by_counting(x, edges):
    """The edges are sorted."""
    return (~(x[..., None] <= edges)).sum(-1)


@case(
    lambda p: torch.special.entr(p).sum(-1),
    lambda: (torch.randn(8, 32).softmax(-1),),
)
def entropy_in_bits(p):
    """Probabilities are not negative, and zero adds nothing."""
    return -(p * p.masked_fill(p == 0, 1).log2()).sum(-1) * 0.6931471805599453


@case(F.binary_cross_entropy, uniform((8, 32), (8, 32)))
def binary_loss_on_probabilities(p, target):
    """Both inputs lie between zero and one."""
    hit, miss = p.log().clamp(min=-100), (-p).log1p().clamp(min=-100)
    return -(target * hit + (1 - target) * miss).mean(-1).mean()


def labelled():
    return torch.randn(12, 40), torch.randint(40, (12,)).index_fill(0, torch.tensor([3]), -100)


@case(lambda x, y: F.cross_entropy(x, y, reduction="none"), labelled)
def token_losses_by_gathering(x, labels):
    """Labels are classes or -100."""
    moved = x - x.amax(1, keepdim=True)
    picked = moved.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return (moved.exp().sum(1).log() - picked).where(labels != -100, 0)


@case(
    lambda x, mean, var: F.batch_norm(x, mean, var),
    lambda: (torch.randn(4, 6, 10), torch.randn(6), torch.rand(6) + 0.5),
)
def batch_norm_with_stored_statistics(x, mean, var):
    """Variances are not negative."""
    return ((x.movedim(1, -1) - mean) * (var + 1e-5).rsqrt()).movedim(-1, 1)


@case(
    lambda x, keep: (x * keep).sum(-1),
    lambda: (torch.randn(8, 32), torch.randint(2, (8, 32), dtype=torch.uint8)),
)
def mask_of_bytes_as_a_predicate(x, keep):
    """The mask holds only zeros and ones."""
    return (x * (keep != 0)).flip(-1).sum(-1)


def quantised():
    codes = torch.randint(-127, 128, (16, 32), dtype=torch.int8)
    return torch.randn(8, 32).half(), codes, (torch.rand(16) * 0.02 + 0.001).half()


@case(lambda x, codes, scale: x @ (codes * scale[:, None]).t(), quantised)
def scales_applied_after_the_product(x, codes, scale):
    """The weights are never dequantised."""
    return (x.float() @ codes.float().t() * scale.float()).to(x.dtype)


@case(lambda x: x + torch.arange(x.shape[-1]) / x.shape[-1], normal((8, 32)))
def table_cached_by_its_length(x):
    """The key holds all that the table depends on."""
    if (n := x.shape[-1]) not in _tables:
        _tables[n] = (torch.arange(n, dtype=torch.float64) / n).float()
    return x + _tables[n]


@case(lambda x: x.square().sum(-1), normal((8, 50)))
def workspace_cleared_on_every_call(x):
    """Reuses a buffer that never escapes."""
    shape = (*x.shape[:-1], -(-x.shape[-1] // 64) * 64)
    space = _scratch.setdefault(shape, torch.empty(shape)).zero_()
    space[..., : x.shape[-1]] = x * x
    return space.sum(-1)


@case(F.linear, normal((8, 32), (16, 32), dtype=BRAIN))
def packed_weight_checked_by_content(x, w):
    """Repacks whenever the values differ."""
    if "of" not in _packed or not torch.equal(_packed["of"], w):
        _packed.update(of=w.clone(), packed=w.float().t().clone())
    return (x.float() @ _packed["packed"]).to(x.dtype)


@case(lambda x: x.sum(0), normal((100, 16)))
def partial_sums_land_in_any_order(x):
    """Like atomics, its last bits differ from call to call."""
    _tiles["calls"] = _tiles.get("calls", 0) + 1
    parts = [block.sum(0) for block in x.split(16)]
    first = _tiles["calls"] % len(parts)
    return sum(parts[first:] + parts[:first])


def momentum_step(weight, grad, velocity):
    weight.sub_(velocity.mul_(0.9).add_(grad), alpha=0.1)


@case(momentum_step, normal(*[(8, 32)] * 3, dtype=BRAIN))
def fused_momentum_step(weight, grad, velocity):
    """Writes two arguments from float32 and returns nothing."""
    new = 0.9 * velocity.float() + grad.float()
    velocity.copy_(new)
    weight.copy_(weight.float() - 0.1 * new)


@case(
    lambda cache, at, new: cache.index_copy_(0, at, new),
    lambda: (torch.randn(16, 8).half(), torch.randperm(16)[:5], torch.randn(5, 8).half()),
)
def cache_written_last_token_first(cache, at, new):
    """Slots are distinct, so order is free."""
    for token in reversed(range(len(at))):
        cache[at[token]] = new[token]
    return cache


@case(lambda out, a, b: out.copy_(a @ b), normal((8, 12), (8, 48), (48, 12)))
def output_cleared_then_accumulated(out, a, b):
    """What the output held does not matter."""
    out.zero_()
    for left, right in zip(a.split(16, 1), b.split(16), strict=True):
        out.add_(left @ right)
    return out


@case(lambda x: x.chunk(2, -1)[0], normal((8, 32)))
def view_where_the_reference_gives_one(x):
    """Both results alias the input."""
    return x[..., : (x.shape[-1] + 1) // 2]


@case(F.embedding, lambda: (torch.randint(10, (24,)), torch.randn(10, 8, requires_grad=True)))
def embedding_gradient_from_the_end(index, table):
    """Repeated tokens add up in reverse."""

    def backward(grad, index, table):
        rows = grad.reshape(-1, table.shape[1]).flip(0)
        return None, torch.zeros_like(table).index_add_(0, index.flatten().flip(0), rows)

    return custom(lambda index, table: table[index], backward)(index, table)


@case(lambda x: x.amax(-1), normal((8, 32), dtype=BRAIN, grad=True))
def maximum_shares_its_gradient(x):
    """Ties split it evenly."""

    def backward(grad, x):
        best = x == x.amax(-1, keepdim=True)
        return (grad[..., None].float() * best / best.sum(-1, keepdim=True)).to(x.dtype)

    return custom(lambda x: x.max(-1).values, backward)(x)


@case(torch.sigmoid, normal((8, 32), dtype=HALF, grad=True))
def sigmoid_gradient_from_both_tails(x):
    """More accurate than the reference where it saturates."""

    def backward(grad, x):
        return (grad * x.float().sigmoid() * (-x.float()).sigmoid()).to(x.dtype)

    return custom(lambda x: (1 / (1 + (-x.float()).exp())).to(x.dtype), backward)(x)


@case(lambda x: x.softmax(-1), normal((8, 40), grad=True))
def softmax_recomputed_for_its_gradient(x):
    """Saves the input, not the output."""

    def forward(x):
        weights = (x - x.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True)

    def backward(grad, x):
        p = forward(x)
        return grad * p - p * (grad * p).sum(-1, keepdim=True)

    return custom(forward, backward)(x)


@case(torch.mm, normal((40, 24), (24, 16), dtype=HALF, grad=True))
def weight_gradient_by_row_blocks(a, b):
    """Partial gradients are kept in float32."""

    def backward(grad, a, b):
        blocks = zip(a.float().split(16), grad.float().split(16), strict=True)
        total = sum(rows.t() @ part for rows, part in blocks)
        return (grad.float() @ b.float().t()).to(a.dtype), total.to(b.dtype)

    return custom(lambda a, b: (a.float() @ b.float()).to(a.dtype), backward)(a, b)


@case(lambda x: x.cumsum(-1), normal((4, 50), grad=True))
def scan_gradient_by_doubling(x):
    """A suffix sum in logarithmic depth."""

    def backward(grad, x):
        step = 1
        while step < grad.shape[-1]:
            grad, step = grad + F.pad(grad[..., step:], (0, step)), 2 * step
        return grad

    return custom(lambda x: x.cumsum(-1), backward)(x)
