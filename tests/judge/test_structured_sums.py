"""Sums whose terms repeat, in sign or in value, err more than sums in a random order do."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from closecall import judge


def in_running_sums(terms, ways):
    """As a vector unit adds up the last dimension."""
    running = np.add.accumulate(terms.unflatten(-1, (-1, ways)).numpy(), -2)
    return torch.from_numpy(running[..., -1, :]).sum(-1)


@pytest.mark.parametrize(("period", "ways"), [(2, 8), (4, 8), (16, 32)])
def test_signs_that_repeat_meet_in_one_running_sum(period, ways):
    signs = torch.where(torch.arange(16384) % period < period // 2, 1.0, -1.0)
    x = (100 + torch.randn(64, 16384)) * signs
    assert judge(in_running_sums(x, ways), lambda x: x.sum(-1), x)
    assert not judge(in_running_sums(x, ways) * 1.05, lambda x: x.sum(-1), x)


@pytest.mark.parametrize("ways", [1, 8])
def test_a_hadamard_transform_of_offset_data(ways):
    matrix = torch.ones(1, 1)
    for _ in range(9):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    x = 100 + torch.randn(16, 512)
    actual = in_running_sums(x[:, None] * matrix.T, ways)
    assert judge(actual, torch.mm, (x, matrix))
    assert not judge(actual.half().float(), torch.mm, (x, matrix))


def one_by_one(terms, bags):
    total = np.zeros((int(bags.max()) + 1, terms.shape[1]), np.float32)
    np.add.at(total, bags.numpy(), terms.numpy())
    return torch.from_numpy(total)


@pytest.fixture
def few_rows():
    return torch.rand(4, 32), torch.randint(4, (18000,))


def test_a_scatter_of_a_few_rows_drifts(few_rows):
    table, ids = few_rows
    terms, bags = table[ids], torch.arange(len(ids)) % 3

    def reference(terms):
        return torch.zeros(3, 32).index_add(0, bags, terms)

    assert judge(one_by_one(terms, bags), reference, terms)
    assert not judge(one_by_one(terms[:-30], bags[:-30]), reference, terms)


@pytest.mark.parametrize(("mode", "divisor"), [("sum", 1), ("mean", 6000)])
def test_an_embedding_bag_of_a_few_rows_drifts(few_rows, mode, divisor):
    table, ids = few_rows
    actual = one_by_one(table[ids], torch.arange(len(ids)) // 6000) / divisor

    def reference(table):
        return F.embedding_bag(ids, table, torch.arange(0, 18000, 6000), mode=mode)

    verdict = judge(actual, reference, table)
    assert verdict and not verdict.evidence["fallback_ops"]
    assert not judge(actual * 1.001, reference, table)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "max"},
        {"mode": "mean", "padding_idx": 1},
        {"mode": "sum", "include_last_offset": True},
        {"mode": "sum", "per_sample_weights": torch.linspace(-1, 1, 60)},
    ],
    ids=str,
)
def test_the_options_of_an_embedding_bag(options):
    table, ids = torch.randn(9, 16), torch.randint(9, (60,))

    def reference(table):
        return F.embedding_bag(ids, table, torch.tensor([0, 25, 25, 60]), **options)

    assert judge(reference, reference, table)
    assert not judge(reference(table) * 1.0001, reference, table)
