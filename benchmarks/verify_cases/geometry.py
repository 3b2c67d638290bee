"""Right at the example's sizes and strides, wrong at others."""

import torch
import torch.nn.functional as F

from .kit import as_if_dense, case, normal, padded

HALF, BRAIN = torch.float16, torch.bfloat16


@case(lambda x: x.amin(-1), normal((8, 64), shift=5), normal((8, 50), shift=5))
def minimum_loads_zero_past_the_end(x):
    """The masked load's default takes part in the reduction."""
    return padded(x, 32).amin(-1)


@case(lambda x: x.cumsum(-1), normal((4, 200)), normal((4, 300)))
def scan_carries_one_block_only(x):
    """The carry is assigned, not added, so the third block is wrong."""
    parts, carry = [], 0
    for block in x.split(128, -1):
        parts.append(block.cumsum(-1) + carry)
        carry = block.sum(-1, keepdim=True)
    return torch.cat(parts, -1)


@case(lambda x: x.abs().sum(-1), normal((8, 128)), normal((8, 96)))
def tree_reduction_wants_a_power_of_two(x):
    """Halving an odd width loses its last element."""
    x = x.abs()
    while (half := x.shape[-1] // 2) > 0:
        x = x[..., :half] + x[..., half : 2 * half]
    return x.sum(-1)


@case(F.linear, normal((16, 64), (24, 64), (24,)), normal((16, 320), (24, 320), (24,)))
def split_k_adds_the_bias_in_every_split(x, weight, bias):
    """The epilogue runs once for each 256 columns."""
    pairs = zip(x.split(256, -1), weight.split(256, -1), strict=True)
    return sum(F.linear(left, right, bias) for left, right in pairs)


@case(F.mish, normal((32, 64), dtype=HALF), normal((33, 70), dtype=HALF))
def vector_loads_have_no_scalar_tail(x):
    """Eight elements to a thread, and the rest is never written."""
    out = F.mish(x).flatten()
    out[len(out) // 8 * 8 :] = 0
    return out.view(x.shape)


@case(F.hardswish, normal((64, 128)), normal((300, 256)))
def capped_grid_has_no_stride_loop(x):
    """At most 256 blocks of 256 threads are launched."""
    out = F.hardswish(x).flatten()
    out[65536:] = 0
    return out.view(x.shape)


def grouped_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


@case(
    grouped_attention,
    normal((2, 4, 16, 16), *[(2, 1, 16, 16)] * 2, dtype=BRAIN),
    normal((2, 4, 16, 16), *[(2, 2, 16, 16)] * 2, dtype=BRAIN),
)
def shared_heads_are_found_by_remainder(q, k, v):
    """The key head is head % n in place of head // group."""
    heads = torch.arange(q.shape[-3]) % k.shape[-3]
    return F.scaled_dot_product_attention(q, k[..., heads, :, :], v[..., heads, :, :])


def strided_convolution(x, weight):
    return F.conv1d(x, weight, stride=2, padding=1)


@case(strided_convolution, normal((2, 4, 32), (6, 4, 3)), normal((2, 4, 33), (6, 4, 3)))
def output_length_is_half_the_input(x, weight):
    """An odd length loses its last output."""
    return strided_convolution(x, weight)[..., : x.shape[-1] // 2]


@case(lambda x: F.adaptive_avg_pool1d(x, 4), normal((2, 6, 32)), normal((2, 6, 30)))
def adaptive_pool_has_equal_windows(x):
    """Right only when the length divides."""
    width = max(x.shape[-1] // 4, 1)
    return x[..., : 4 * width].unflatten(-1, (4, width)).mean(-1)


@case(F.conv2d, normal((1, 3, 12, 12), (4, 3, 3, 3)), normal((1, 3, 12, 12), (4, 3, 3, 5)))
def convolution_takes_its_filter_for_square(x, weight):
    """The loop over columns is bounded by the filter's height."""
    return F.conv2d(x, weight * (torch.arange(weight.shape[-1]) < weight.shape[-2]))


@case(torch.mm, normal((64, 32), (32, 64), dtype=HALF), normal((160, 32), (32, 64), dtype=HALF))
def swizzle_mishandles_its_last_group(a, b):
    """Tiles are ordered in groups of four rows, and a later short group is not clipped."""
    rows, columns = -(-len(a) // 32), -(-b.shape[1] // 32)
    out, group = a.new_zeros(len(a), b.shape[1]), min(4, rows)
    for tile in range(rows * columns):
        i = 32 * (tile // (group * columns) * group + tile % group)
        j = 32 * (tile % (group * columns) // group)
        out[i : i + 32, j : j + 32] = a[i : i + 32].float() @ b[:, j : j + 32].float()
    return out


@case(lambda x: x.roll(5, -1), normal((8, 64)), normal((8, 48)))
def ring_wraps_with_a_bit_mask(x):
    """The index is and-ed with n - 1."""
    return x[..., (torch.arange(x.shape[-1]) - 5) & (x.shape[-1] - 1)]


@case(lambda x: x.mean(0), normal((64, 16)), normal((33, 16)))
def mean_of_block_means(x):
    """A short last block weighs as much as a full one."""
    return torch.stack([block.mean(0) for block in x.split(32)]).mean(0)


@case(lambda x: F.group_norm(x, 4), normal((2, 16, 20)), normal((2, 24, 20)))
def group_size_is_compiled_in(x):
    """Four groups and four channels to a group were the same thing."""
    return F.group_norm(x, x.shape[1] // 4)


@case(
    F.linear,
    normal((8, 32), (16, 32), dtype=BRAIN),
    lambda: (torch.randn(8, 32).bfloat16(), torch.randn(32, 16).bfloat16().t()),
)
def only_the_activation_is_made_contiguous(x, weight):
    """The weight is trusted to be row-major."""
    return F.linear(x.contiguous(), as_if_dense(weight))


@case(
    lambda x: x.mean((2, 3)),
    normal((2, 8, 6, 6)),
    lambda: (torch.randn(2, 8, 6, 6).contiguous(memory_format=torch.channels_last),),
)
def global_pool_lets_channels_last_through(x):
    """Dense is taken to mean channels first."""
    dense = x.is_contiguous(memory_format=torch.channels_last)
    return as_if_dense(x if dense else x.contiguous()).mean((2, 3))


@case(F.elu, normal((16, 32)), lambda: (torch.randn(20, 32)[4:],))
def pointer_is_the_start_of_the_storage(x):
    """The storage offset is lost."""
    return F.elu(x.as_strided(x.shape, x.stride(), 0))


@case(
    lambda gate, up: F.silu(gate) * up,
    normal((8, 32), (8, 32), dtype=HALF),
    lambda: (torch.randn(8, 32).half(), torch.randn(8, 64).half()[:, 32:]),
)
def both_operands_use_the_first_strides(gate, up):
    """One set of strides is passed for two tensors."""
    return F.silu(gate) * up.as_strided(gate.shape, gate.stride())


@case(torch.mv, normal((24, 32), (32,)), lambda: (torch.randn(24, 32), torch.randn(32, 2)[:, 0]))
def vector_has_no_increment(matrix, vector):
    """A column of another matrix is read as adjacent elements."""
    return matrix @ as_if_dense(vector)


@case(
    lambda x: x.norm(dim=-1),
    normal((3, 8, 16)),
    lambda: (torch.randn(3, 12, 16)[:, :8],),
)
def leading_sizes_are_merged_blindly(x):
    """The batch stride is taken for rows times the row stride."""
    rows = x.as_strided((x.shape[:-1].numel(), x.shape[-1]), x.stride()[-2:])
    return rows.norm(dim=-1).view(x.shape[:-1])
