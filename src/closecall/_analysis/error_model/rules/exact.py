"""Ops that move, pick or compare values, and round nothing."""

from .registry import RoundingRule, add_rule

MOVES = RoundingRule(is_exact=True)
SATURATES = RoundingRule(is_exact=True, saturating=True)
DECIDES = RoundingRule(is_exact=True, discontinuous=True)

add_rule(
    MOVES,
    """
    alias detach clone lift_fresh_copy reshape expand permute transpose t squeeze unsqueeze
    slice select narrow_copy diagonal unfold split split_with_sizes unsafe_split unbind
    unsafe_split_with_sizes cat stack flip roll rot90 repeat tril triu diag_embed block_diag
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col
    index _unsafe_index index_select gather take embedding masked_select masked_scatter
    masked_fill index_fill index_copy where slice_scatter select_scatter diagonal_scatter
    slice_backward select_backward diagonal_backward max_unpool2d max_unpool3d
    view_as_real view_as_complex complex _conj _conj_physical conj_physical _neg_view neg abs
    zeros ones full eye scalar_tensor zeros_like ones_like full_like new_zeros new_ones
    new_full fill zero nan_to_num closecall::read closecall::write as_strided_scatter lu_unpack
    _to_sparse _to_dense isnan isinf isneginf isposinf
    """,
)
add_rule(
    SATURATES, "relu clamp clamp_min clamp_max hardtanh maximum minimum fmax fmin amax amin aminmax"
)
add_rule(
    DECIDES,
    """
    eq ne lt le gt ge signbit sign sgn copysign heaviside any all
    logical_and logical_or logical_xor logical_not floor ceil trunc round frac count_nonzero
    threshold threshold_backward hardtanh_backward hardshrink hardshrink_backward
    softshrink_backward searchsorted bucketize isin frexp nextafter hash_tensor nonzero
    nonzero_static _unique _unique2 unique_dim unique_consecutive
    closecall::reinterpret closecall::quantise
    """,
)
# PyTorch promises the first of equal values from these, and nothing from the others.
add_rule(
    RoundingRule(is_exact=True, discontinuous=True, ties="rounded"),
    """
    max min argmax argmin cummax cummin max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d
    """,
)
add_rule(
    RoundingRule(is_exact=True, discontinuous=True, ties="always"),
    "topk sort kthvalue median nanmedian mode",
)
