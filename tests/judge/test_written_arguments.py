"""Arguments that a kernel writes are results."""

import pytest
import torch

from closecall import InputError, judge, tolerance


@pytest.fixture
def pair():
    return tuple(torch.randn(2, 6, 40, generator=torch.Generator().manual_seed(0)).clone())


def add_and_scale(x, residual):
    residual.add_(x)
    return residual * 0.3


def test_a_residual_that_is_never_written(pair):
    verdict = judge(lambda x, residual: (x + residual) * 0.3, add_and_scale, pair)
    assert (verdict.kind, verdict.cause) == ("bug", "unwritten")
    assert verdict.where.output == "argument residual"
    assert judge(add_and_scale, add_and_scale, pair).confidence == "firm"


def test_a_residual_with_one_wrong_row(pair):
    def kernel(x, residual):
        out = add_and_scale(x, residual)
        residual[4] += 1
        return out

    verdict = judge(kernel, add_and_scale, pair)
    assert (verdict.kind, verdict.where.ranges[0]) == ("bug", (4, 4))
    assert "argument residual [4" in str(verdict)


def test_an_array_shows_nothing_of_the_arguments(pair):
    verdict = judge((pair[0] + pair[1]) * 0.3, add_and_scale, pair)
    assert verdict and "also writes to residual" in str(verdict)


def store(x, out):
    out.copy_(x.exp())


@pytest.mark.parametrize(
    "reference", [store, lambda x, out: x.exp(), lambda x, out: torch.exp(x, out=out)]
)
@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.parametrize(("gain", "kind"), [(1, "rounding"), (1.01, "bug")])
def test_a_destination_in_any_style(pair, reference, returns, gain, kind):
    def kernel(x, out):
        out.copy_(x.exp() * gain)
        return out if returns else None

    verdict = judge(kernel, reference, pair)
    assert (verdict.kind, verdict.confidence) == (kind, "firm")


def test_a_reference_that_returns_nothing_has_a_tolerance_and_takes_an_array(pair):
    assert 0 < tolerance(store, pair).rtol < 1e-5
    assert judge(pair[0].exp(), store, pair)
    assert judge(pair[0].exp2(), store, pair).kind == "bug"


def test_an_input_that_is_used_as_scratch_is_a_note(pair):
    verdict = judge(lambda x: x.exp_().clone(), lambda x: x.exp(), pair[0])
    assert (verdict.kind, verdict.confidence) == ("rounding", "likely")
    assert "The kernel writes to x" in str(verdict)


def test_a_workspace_that_is_never_cleared_is_a_note(pair):
    workspace = torch.zeros(40)
    verdict = judge(lambda x: workspace.add_(x.sum(0)).clone(), lambda x: x.sum(0), pair[0])
    assert (verdict.kind, verdict.confidence) == ("rounding", "likely")
    assert "keeps state" in str(verdict) and not workspace.any()


def test_a_side_that_does_nothing_is_refused(pair):
    with pytest.raises(InputError, match="actual returned no tensor, and wrote none"):
        judge(lambda x: None, torch.exp, pair[0])
    with pytest.raises(InputError, match="reference returned no tensor, and wrote to no"):
        judge(torch.exp, lambda x: None, pair[0])


def test_a_pass_points_to_verify(pair):
    assert "closecall.verify" in str(judge(torch.exp, torch.exp, pair[0]))


def test_a_saved_case_holds_the_argument(pair, tmp_path):
    judge(lambda x, residual: (x + residual) * 0.3, add_and_scale, pair, save=tmp_path / "case")
    assert "argument residual" in (tmp_path / "case" / "case.json").read_text()


def test_destinations_pair_up_by_shape(pair):
    def kernel(x, sums, out):
        sums.copy_(out.copy_(x.exp()).sum(1))

    args = pair[0], torch.zeros(6), torch.zeros(6, 40)
    assert judge(kernel, lambda x, sums, out: (x.exp(), x.exp().sum(1)), args)


def test_a_destination_that_holds_the_result_already(pair):
    args = pair[0], pair[0].exp()
    assert judge(store, lambda x, out: x.exp(), args)
    assert judge(lambda x, out: None, lambda x, out: x.exp(), args).cause == "zeros"


def test_an_argument_that_is_resized_or_given_new_memory(pair):
    def times(factor):
        def kernel(x, out):
            torch.mul(x, factor, out=out)

        return kernel

    assert judge(times(3), times(2), (pair[0], torch.empty(0))).kind == "bug"
    assert judge(lambda x: setattr(x, "data", x * 2), lambda x: x.mul_(2), pair[0].clone())
