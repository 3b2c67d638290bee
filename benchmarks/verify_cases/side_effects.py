"""Faults in state, written arguments, aliases and gradients."""

import torch
import torch.nn.functional as F

from .kit import as_if_dense, case, custom, normal

HALF, BRAIN = torch.float16, torch.bfloat16
ROWS, PAIR = normal((8, 32)), normal((8, 32), (8, 32))
_tables, _scratch, _totals, _scales, _saved = {}, {}, {}, {}, {}


def ramp(x):
    return torch.arange(x.shape[-1]) / x.shape[-1]


@case(lambda x: x + ramp(x), ROWS, normal((8, 16)), stateful=True)
def table_is_rebuilt_only_when_it_grows(x):
    """A shorter call gets the start of a longer call's table."""
    if len(_tables.get("ramp", ())) < x.shape[-1] or not _tables:
        _tables["ramp"] = ramp(x)
    return x + _tables["ramp"][: x.shape[-1]]


@case(lambda x: x.square().sum(-1), normal((8, 64)), normal((8, 40)), stateful=True)
def workspace_keeps_an_earlier_tail(x):
    """A narrow call sums what a wider one left in the padding."""
    shape = (*x.shape[:-1], -(-x.shape[-1] // 64) * 64)
    space = _scratch.setdefault(shape, torch.zeros(shape))
    space[..., : x.shape[-1]] = x.square()
    return space.sum(-1)


@case(lambda x: x.abs().amax(0), ROWS, ROWS, stateful=True)
def atomic_maximum_is_never_reset(x):
    """Each call starts from the last one's result."""
    top = _totals.setdefault(x.shape, torch.zeros(x.shape[1:]))
    return top.copy_(top.maximum(x.abs().amax(0))).clone()


WEIGHTS = normal((8, 32), (16, 32), dtype=HALF)


@case(lambda x, w: F.linear(x, F.normalize(w)), WEIGHTS, WEIGHTS, stateful=True)
def normalised_weight_is_cached_by_identity(x, w):
    """An optimizer step in place goes unseen."""
    if _scales.get("of") is not w:
        _scales.update(of=w, unit=F.normalize(w))
    return F.linear(x, _scales["unit"])


@case(lambda x: x.median(-1).values, normal((8, 33)), normal((8, 33)), stateful=True)
def median_sorts_the_callers_rows(x):
    """The input is used as scratch space."""
    return x.copy_(x.sort().values)[..., (x.shape[-1] - 1) // 2].clone()


def momentum_step(weight, grad, velocity):
    weight.sub_(velocity.mul_(0.9).add_(grad), alpha=0.1)


@case(
    momentum_step,
    normal(*[(8, 32)] * 3),
    lambda: (torch.randn(8, 32), torch.randn(8, 32), torch.randn(32, 8).t()),
)
def velocity_is_written_to_a_contiguous_copy(weight, grad, velocity):
    """A strided state is never updated."""
    momentum_step(weight, grad, velocity.contiguous())


@case(
    lambda out, a, b: out.copy_(a @ b),
    lambda: (torch.zeros(8, 12), torch.randn(8, 16), torch.randn(16, 12)),
    normal((8, 12), (8, 16), (16, 12)),
)
def output_argument_is_accumulated_into(out, a, b):
    """Right only when the caller has cleared it."""
    return out.add_(a @ b)


def slots(first):
    def build():
        at = torch.tensor([first, 9, 4, 13])
        return torch.randn(16, 8).bfloat16(), at, torch.randn(4, 8).bfloat16()

    return build


@case(lambda cache, at, new: cache.index_copy_(0, at, new), slots(2), slots(0))
def cache_write_skips_slot_zero(cache, at, new):
    """The guard is slot > 0."""
    return cache.index_copy_(0, at[at > 0], new[at > 0])


@case(lambda x: x.clamp(-10, 10), ROWS, ROWS, stateful=True)
def fast_path_returns_its_argument(x):
    """With nothing to clip, the result aliases the input."""
    return x if (x.abs() <= 10).all() else x.clamp(-10, 10)


@case(lambda x, y: (x + y, x + y), PAIR, PAIR, stateful=True)
def hidden_and_residual_are_one_tensor(x, y):
    """Writing to one result changes the other."""
    total = x + y
    return total, total


@case(F.hardtanh, normal((8, 32), scale=0.2, grad=True), normal((8, 32), scale=2, grad=True))
def clip_passes_gradients_above_its_ceiling(x):
    """Only the lower bound is tested."""
    return custom(F.hardtanh, lambda grad, x: grad * (x > -1))(x)


def lookups(index):
    return lambda: (index(), torch.randn(32, 8, requires_grad=True))


@case(
    F.embedding,
    lookups(lambda: torch.randperm(32)[:12]),
    lookups(lambda: torch.randint(4, (12,))),
)
def embedding_gradient_is_stored_not_added(index, table):
    """A repeated token keeps one contribution."""

    def backward(grad, index, table):
        return None, torch.zeros_like(table).index_put_((index,), grad)

    return custom(F.embedding, backward)(index, table)


@case(
    lambda x: x.amax(-1),
    normal((8, 32), grad=True),
    lambda: (torch.randn(8, 32).clamp(max=0.5).requires_grad_(),),
)
def every_maximum_gets_the_whole_gradient(x):
    """Ties multiply the gradient."""

    def backward(grad, x):
        return grad[..., None] * (x == x.amax(-1, keepdim=True))

    return custom(lambda x: x.amax(-1), backward)(x)


@case(
    torch.sigmoid,
    normal((8, 32), dtype=HALF, grad=True),
    normal((8, 32), dtype=HALF, scale=8, grad=True),
)
def sigmoid_gradient_overflows_in_float16(x):
    """The exponential is infinite below -11."""

    def backward(grad, x):
        fall = (-x).exp().float()
        return (grad * fall / (1 + fall).square()).to(x.dtype)

    return custom(torch.sigmoid, backward)(x)


@case(torch.add, normal((32, 16), (16,), grad=True), normal((100, 16), (16,), grad=True))
def bias_gradient_shares_its_partial_buffers(x, bias):
    """Rows beyond 64 overwrite earlier rows' partial sums."""

    def backward(grad, x, bias):
        rows = grad.reshape(-1, grad.shape[-1])[-64:]
        return grad.sum_to_size(x.shape), rows.sum(0).sum_to_size(bias.shape)

    return custom(torch.add, backward)(x, bias)


@case(
    torch.sin,
    normal((16, 32), grad=True),
    lambda: (torch.randn(32, 16).t().requires_grad_(),),
)
def backward_reads_the_saved_input_as_dense(x):
    """The forward pass makes a contiguous copy, but saves the original."""
    return custom(lambda x: x.contiguous().sin(), lambda grad, x: grad * as_if_dense(x).cos())(x)


@case(torch.exp, normal((8, 32), grad=True), normal((8, 32), grad=True), stateful=True)
def activation_is_saved_in_a_global(x):
    """A second forward pass spoils the first one's backward pass."""

    def forward(x):
        _saved[x.shape] = x.exp()
        return _saved[x.shape].clone()

    return custom(forward, lambda grad, x: grad * _saved[x.shape])(x)
