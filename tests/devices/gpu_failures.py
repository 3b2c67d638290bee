"""Tests that fail on a GPU, each with the verdict in its name. They run under the plugin."""

import os

import torch
import triton
import triton.language as tl
from torch.testing import assert_close

DEVICE = os.environ["TEST_DEVICE"]
EXACTLY = {"rtol": 0, "atol": 0}
TILE = 32


@triton.jit
def softmax_kernel(X, Out, length, padding, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    row = tl.load(X + tl.program_id(0) * length + at, at < length, padding)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(Out + tl.program_id(0) * length + at, weights / tl.sum(weights, 0), at < length)


@triton.jit
def matmul_kernel(A, B, Out, DEPTH: tl.constexpr, STOP: tl.constexpr, TILE: tl.constexpr):
    down, across = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, STOP, TILE):
        total += tl.dot(
            tl.load(A + down * DEPTH + k + across), tl.load(B + (k + down) * TILE + across)
        )
    tl.store(Out + down * TILE + across, total)


def softmax(x, padding):
    softmax_kernel[(len(x),)](x, out := torch.empty_like(x), x.shape[1], padding, 512)
    return out


def in_a_graph(function):
    """The CPU has no graphs, and just calls it."""
    result = function()  # Triton must compile first
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = function()
        graph.replay()
    return result


def check_softmax(padding, run=lambda function: function()):
    torch.manual_seed(0)
    x = torch.randn(16, 300, device=DEVICE)
    assert_close(run(lambda: softmax(x, padding)), x.softmax(1), **EXACTLY)


def check_matmul(stop):
    torch.manual_seed(0)
    a, b = (torch.randn(shape, device=DEVICE).half() for shape in ((TILE, 512), (512, TILE)))
    matmul_kernel[(1,)](a, b, out := torch.empty(TILE, TILE, device=DEVICE), 512, stop, TILE)
    assert_close(out, a.float() @ b.float(), **EXACTLY)


def test_rounding_in_a_softmax():
    check_softmax(-torch.inf)


def test_bug_in_a_softmax_that_pads_with_zeros():
    check_softmax(0.0)


def test_rounding_in_a_graph():
    check_softmax(-torch.inf, in_a_graph)


def test_bug_in_a_graph():
    check_softmax(0.0, in_a_graph)


def test_rounding_in_a_matmul():
    check_matmul(512)


def test_bug_in_a_matmul_that_stops_early():
    check_matmul(512 - TILE)
