"""Right on the example's values, wrong on others that training and serving produce."""

import torch
import torch.nn.functional as F

from .kit import case, normal, uniform

HALF, BRAIN = torch.float16, torch.bfloat16


@case(torch.tanh, normal((8, 64)), normal((8, 64), scale=30))
def tanh_from_one_exponential(x):
    """Infinity over infinity above 44."""
    grown = (2 * x).exp()
    return (grown - 1) / (grown + 1)


def binary(scale):
    return lambda: (torch.randn(8, 32) * scale, torch.randint(2, (8, 32)).float())


@case(F.binary_cross_entropy_with_logits, binary(1), binary(15))
def logistic_loss_clamps_its_probability(x, target):
    """Confident mistakes cost at most 16."""
    hit, miss = x.sigmoid().clamp(min=1e-7), (-x).sigmoid().clamp(min=1e-7)
    return -(target * hit.log() + (1 - target) * miss.log()).mean()


def with_a_zero_row():
    return (torch.randn(8, 32).index_fill(0, torch.tensor([7]), 0),)


@case(lambda x: F.normalize(x, dim=-1), normal((8, 32)), with_a_zero_row)
def unit_vectors_have_no_floor(x):
    """A padding row gives NaN."""
    return x / x.norm(dim=-1, keepdim=True)


@case(lambda x: x.argmax(-1), normal((8, 64)), lambda: (torch.randn(8, 64).clamp(max=1),))
def argmax_takes_the_last_of_equals(x):
    """The reference promises the first."""
    return x.shape[-1] - 1 - x.flip(-1).argmax(-1)


@case(
    lambda x: x.topk(2).values,
    normal((8, 16)),
    lambda: (torch.randn(8, 16).mul(2).round().clamp(max=2),),
)
def router_masks_the_winner_by_value(x):
    """A tie for first place removes both experts."""
    first = x.amax(-1, keepdim=True)
    return torch.cat([first, x.masked_fill(x == first, -torch.inf).amax(-1, keepdim=True)], -1)


@case(lambda x: x.mean(-1), normal((4, 512), dtype=HALF), normal((4, 512), dtype=HALF, shift=200))
def mean_stores_its_sum_in_float16(x):
    """The sum overflows though the mean is small."""
    return x.sum(-1) / x.shape[-1]


@case(
    lambda x: F.max_pool2d(x, 3, 1, 1),
    uniform((1, 4, 10, 10)),
    normal((1, 4, 10, 10), shift=-1),
)
def max_pool_has_a_border_of_zeros(x):
    """Wrong at the edges for negative activations."""
    return F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 1)


@case(lambda x: x.remainder(2.0), uniform((8, 32)), normal((8, 32)))
def remainder_has_the_sign_of_c(x):
    """It is fmod."""
    return x.fmod(2.0)


@case(torch.round, normal((8, 32)), lambda: (torch.randint(-8, 8, (8, 32)) / 2,))
def halves_round_away_from_zero(x):
    """It is roundf in place of rintf."""
    return (x.abs() + 0.5).floor().copysign(x)


def left_padded(count):
    return lambda: (torch.randn(4, 96).index_fill(1, torch.arange(count), -torch.inf),)


@case(lambda x: x.log_softmax(-1), left_padded(3), left_padded(40))
def online_normaliser_meets_a_masked_block(x):
    """A first block of minus infinity makes the running sum NaN."""
    top, total = torch.full((*x.shape[:-1], 1), -torch.inf), 0
    for block in x.split(32, -1):
        top, before = top.maximum(block.amax(-1, keepdim=True)), top
        total = total * (before - top).exp() + (block - top).exp().sum(-1, keepdim=True)
    return x - top - total.log()


def distributions(floor):
    def build():
        weights = torch.rand(8, 32)
        weights = weights * (weights >= floor)
        return torch.randn(8, 32).log_softmax(-1), weights / weights.sum(-1, keepdim=True)

    return build


@case(lambda q, p: F.kl_div(q, p, reduction="none").sum(-1), distributions(0), distributions(0.5))
def divergence_multiplies_zero_by_its_log(q, p):
    """A truncated teacher distribution gives NaN."""
    return (p * (p.log() - q)).sum(-1)


def soft_cap(x):
    return 30 * (x / 30).tanh()


@case(soft_cap, normal((8, 64), dtype=BRAIN), normal((8, 64), dtype=BRAIN, scale=25))
def soft_cap_is_a_hard_clamp(x):
    """The two agree only near zero."""
    return x.clamp(-30, 30)


def distances(a, b):
    return (a[:, None] - b).norm(dim=-1)


@case(distances, normal((12, 32), (10, 32)), normal((12, 32), (10, 32), shift=200))
def distances_by_expanding_the_square(a, b):
    """Cancels for points far from the origin."""
    return (a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.t()).relu().sqrt()


def prefix_sum(x, lengths):
    return x.where(torch.arange(x.shape[1]) < lengths[:, None], 0).sum(1)


def sequences(shortest):
    return lambda: (torch.randn(6, 24), torch.tensor([shortest, 24, 7, 13, 2, 19]))


@case(prefix_sum, sequences(5), sequences(0))
def first_element_is_loaded_before_the_loop(x, lengths):
    """An empty slot in the batch gets one element."""
    return prefix_sum(x, lengths.clamp(min=1))


def positions(limit):
    return lambda: (torch.randint(limit, (16,)), torch.rand(8).bfloat16())


@case(
    lambda at, rate: (at[:, None] * rate.double()).cos().to(rate.dtype),
    positions(128),
    positions(4096),
)
def positions_pass_through_bfloat16(at, rate):
    """Whole numbers above 256 are rounded."""
    return (at[:, None].to(rate.dtype).float() * rate.float()).cos().to(rate.dtype)


@case(torch.expm1, normal((8, 64)), normal((8, 64), scale=1e-5))
def expm1_subtracts_one(x):
    """Small steps lose their digits."""
    return x.exp() - 1


def decayed(x, gate):
    state, out = 0, []
    for step, keep in zip(x.unbind(-1), gate.sigmoid().unbind(-1), strict=True):
        out.append(state := state * keep + step)
    return torch.stack(out, -1)


@case(decayed, normal((4, 32), (4, 32)), normal((4, 32), (4, 32), shift=-5))
def recurrence_divides_by_its_decay(x, gate):
    """The running product underflows when the gates close."""
    decay = gate.sigmoid().cumprod(-1)
    return decay * (x / decay).cumsum(-1)
