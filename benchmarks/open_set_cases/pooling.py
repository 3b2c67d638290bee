"""Average pooling of images, and of bags of embeddings."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .common import Kernel, bug, loss

PADDING_ID = 0


@triton.jit
def pool_kernel(
    X, Y, stride_c, stride_h, stride_w, h, w, out_h, out_w, BLOCK: tl.constexpr, FAULT: tl.constexpr
):
    """A 3 x 3 window, with stride 2 and padding 1."""
    channel, cells = tl.program_id(0), tl.arange(0, BLOCK)
    live = cells < out_h * out_w
    width = out_h if FAULT == "height_for_width" else out_w
    pad = 0 if FAULT == "window_not_shifted" else 1
    total, count = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for tap in range(9):
        i, j = cells // width * 2 - pad + tap // 3, cells % width * 2 - pad + tap % 3
        inside = live & (i >= 0) & (i < h) & (j >= 0) & (j < w)
        if FAULT == "flat_bounds":
            inside = live & (i * w + j >= 0) & (i * w + j < h * w)
        total += tl.load(X + channel * stride_c + i * stride_h + j * stride_w, inside, 0.0)
        count += inside.to(tl.float32)
    tl.store(Y + channel * out_h * out_w + cells, total / tl.maximum(count, 1.0), live)


def pool(fault, x):
    _, channels, h, w = x.shape
    y = torch.zeros(1, channels, (h + 1) // 2, (w + 1) // 2)
    strides = (h * w, w, 1) if fault == "assumes_contiguous" else x.stride()[1:]
    pool_kernel[(channels,)](x, y, *strides, h, w, *y.shape[2:], 128, fault)
    return y


POOL = Kernel(
    "average_pool",
    lambda: (torch.randn(1, 6, 17, 23).contiguous(memory_format=torch.channels_last),),
    lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    pool,
    {
        "flat_bounds": bug(
            "Windows at the sides wrap into the next image row.",
            "padding terms formula index column",
        ),
        "window_not_shifted": bug("The window's origin ignores the padding.", "index formula"),
        "height_for_width": bug("The output index is split by the height.", "layout index"),
        "assumes_contiguous": bug("A channels-last input is read as contiguous.", "layout"),
    },
)


@triton.jit
def bag_kernel(Table, Ids, Offsets, Y, size, d, padding, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    bag, dims = tl.program_id(0), tl.arange(0, BLOCK)
    first, end = tl.load(Offsets + bag), tl.load(Offsets + bag + 1)
    if FAULT == "inclusive_end":
        end = tl.minimum(end + 1, size)
    total, count = tl.zeros([BLOCK], tl.float32), 0.0
    for at in range(first, end):
        entry = tl.load(Ids + at)
        real = entry != padding
        if FAULT == "narrow_ids":
            entry = entry.to(tl.uint8).to(tl.int64)
        row = tl.load(Table + entry * d + dims, real & (dims < d), 0.0)
        if FAULT == "fixed_point":
            row = tl.floor(row * 1048576 + 0.5) / 1048576
        total += row
        count += 1.0 if FAULT == "counts_padding" else real.to(tl.float32)
    tl.store(Y + bag * d + dims, total / tl.maximum(count, 1.0), dims < d)


def bags(fault, table, ids, offsets):
    y = torch.zeros(len(offsets) - 1, table.shape[1])
    bag_kernel[(len(y),)](table, ids, offsets, y, len(ids), y.shape[1], PADDING_ID, 64, fault)
    return y


def bag_inputs():
    offsets = F.pad(torch.randint(12, (23,)).cumsum(0), (1, 0))
    ids = torch.randint(1, 280, (int(offsets[-1]),))
    ids[::11] = PADDING_ID
    return 0.02 * torch.randn(280, 48), ids, offsets


def bag_reference(table, ids, offsets):
    return F.embedding_bag(
        ids, table, offsets, mode="mean", include_last_offset=True, padding_idx=PADDING_ID
    )


BAGS = Kernel(
    "embedding_bag",
    bag_inputs,
    bag_reference,
    bags,
    {
        "inclusive_end": bug("Each bag takes the next one's first entry too.", "index terms"),
        "narrow_ids": bug("The ids wrap around in eight bits.", "index row"),
        "counts_padding": bug("Padding entries count in the divisor.", "padding formula row"),
        "fixed_point": loss("The sum is kept in fixed point, with 20 fraction bits."),
    },
)

KERNELS = [POOL, BAGS]
