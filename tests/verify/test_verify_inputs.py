"""What is worked out from one example: tied sizes, and what each argument may hold."""

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

from closecall._program.capture.isolation import Call
from closecall._program.capture.trace import record
from closecall._workflows.verify.inputs.axes import find_axes
from closecall._workflows.verify.inputs.example import Example
from closecall._workflows.verify.inputs.recipe import Recipe


def example_of(reference, *args):
    call = Call(reference, args, {}, 0, written=None)
    return Example(reference, call, record(call, set()))


def axes_of(reference, *args):
    axes = find_axes(example_of(reference, *args), lambda: False)
    return {" ".join(f"{name}{dim}" for name, dim in axis.dims): axis.step for axis in axes}


def grouped_attention(q, k, v):
    k, v = (each.repeat_interleave(q.shape[0] // each.shape[0], 0) for each in (k, v))
    return (q @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize(
    ("reference", "shapes", "expected"),
    [
        (lambda a, b: a @ b, [(8, 8), (8, 8)], {"a0": 1, "a1 b0": 1, "b1": 1}),
        (lambda a, b: a @ b, [(1, 4, 6), (1, 6, 5)], {"a0 b0": 1, "a1": 1, "a2 b1": 1, "b2": 1}),
        (lambda x, bias: x + bias, [(6, 8), (1, 8)], {"x0": 1, "x1 bias1": 1}),
        (lambda x: x.unflatten(1, (4, -1)).sum(1), [(3, 16)], {"x0": 1, "x1": 4}),
        (lambda x, w: F.glu(x) * w, [(3, 16), (8,)], {"x0": 1, "x1 w0": 2}),
        (lambda x, table: x + table[: len(x)], [(8,), (8,)], {"x0 table0": 1}),
        (lambda q, k: (q.sin(), k.sin()), [(4, 6), (4, 6)], {"q0 k0": 1, "q1 k1": 1}),
        (lambda x, out: x.sum(1), [(4, 6), (4,)], {"x0": 1, "x1": 1}),
        (
            grouped_attention,
            [(4, 5, 6), (2, 7, 6), (2, 7, 6)],
            {"q0": 2, "q1": 1, "q2 k2": 1, "k0 v0": 1, "k1 v1": 1, "v2": 1},
        ),
    ],
)
def test_which_sizes_are_tied(reference, shapes, expected):
    assert axes_of(reference, *map(randn, shapes)) == expected


def test_a_modules_width_is_fixed():
    assert axes_of(torch.nn.Linear(8, 8), randn(8, 8)) == {"input0": 1}


def inputs_like(reference, *args):
    """With each mode of each argument, at the example's sizes and at others."""
    example = example_of(reference, *args)
    recipes = [Recipe()]
    for axis in find_axes(example, lambda: False):
        recipes += [axis.resized(example, Recipe(), size) for size in (3, 41)]
    modes = [(name, mode) for name in example.tensors for mode in example.values[name].modes]
    built = (example.build(each.with_values(dict([pair]))) for each in recipes for pair in modes)
    found = [each.call.args for each in built if each]
    assert len(found) > 2 * len(recipes)
    return found


def test_indices_stay_in_range_and_reach_its_end():
    found = inputs_like(lambda table, at: table[at], randn(20, 4), randint(9, (12,)))
    assert all(at.min() >= 0 and at.max() < len(table) for table, at in found)
    assert any(at.max() == 40 for _, at in found)


def test_labels_take_the_ignored_one():
    found = inputs_like(F.cross_entropy, randn(12, 7), randint(7, (12,)))
    assert {int(labels.min()) for _, labels in found if labels.min() < 0} == {-100}


def test_lengths_stay_within_their_dimension():
    def masked_sum(x, lengths):
        return (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1)

    found = inputs_like(masked_sum, randn(4, 10), torch.tensor([9, 2, 7, 4]))
    assert all(lengths.max() <= x.shape[1] for x, lengths in found)
    assert any(lengths.max() == 41 for _, lengths in found)


@pytest.mark.parametrize(
    ("parts", "sizes"),
    [([0, 4, 9, 14], torch.diff), ([4, 5, 5], torch.clone)],
    ids=["offsets", "sizes"],
)
def test_a_packed_dimension_stays_whole(parts, sizes):
    def sums(x, parts):
        return torch.stack([each.sum() for each in x.split(sizes(parts).tolist())])

    found = inputs_like(sums, randn(14), torch.tensor(parts))
    assert all(sizes(parts).sum() == len(x) and sizes(parts).min() >= 0 for x, parts in found)
    assert any(sizes(parts).min() == 0 for _, parts in found)


def test_an_integer_that_repeats_a_size_follows_it():
    found = inputs_like(lambda x, n: x.sum(-1), randn(4, 10), 10)
    assert {(x.shape[1], n) for x, n in found} == {(3, 3), (10, 10), (41, 41)}


def test_a_buffer_has_the_shape_of_the_result():
    found = inputs_like(lambda a, b, out: torch.cat([a, b]), randn(4), randn(5), torch.zeros(9))
    assert all(len(out) == len(a) + len(b) for a, b, out in found)


@pytest.mark.parametrize(
    ("make", "holds"),
    [
        (lambda x: x.softmax(-1), lambda x: x.min() >= 0 and (x.sum(-1) - 1).abs().max() < 1e-5),
        (lambda x: x.log_softmax(-1), lambda x: x.logsumexp(-1).abs().max() < 1e-5),
        (torch.tril, lambda x: not x.triu(1).any()),
        (lambda x: x + x.T, lambda x: x.equal(x.T)),
        (lambda x: x.sort().values, lambda x: (x[:, 1:] >= x[:, :-1]).all()),
        (lambda x: x[:, :5].repeat(1, 2), lambda x: torch.equal(*x.chunk(2, 1))),
        (lambda x: x.where(x > 9, 0).masked_fill(x > 0, -1e9), lambda x: (x % 1e9 == 0).all()),
    ],
    ids=["probabilities", "log", "triangular", "symmetric", "sorted", "halves", "mask"],
)
def test_structure_is_kept(make, holds):
    assert all(holds(x) for (x,) in inputs_like(torch.clone, make(randn(10, 10))))


def test_layouts_hold_the_same_values_and_keep_the_examples_order():
    x = randn(2, 3, 5, 4).mT
    example = example_of(lambda x: x + 1, x)
    built = {n: example.build(Recipe(layouts={"x": n})).call.args[0] for n in example.layouts("x")}
    assert built.pop("expanded").stride(0) == 0
    assert all(each.equal(x) for each in built.values())
    assert (
        len({(each.stride(), each.storage_offset()) for each in built.values()}) == len(built) > 5
    )
    assert example.build(Recipe(shapes={"x": (2, 3, 6, 7)})).call.args[0].mT.is_contiguous()
