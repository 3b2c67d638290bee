"""The table of units and their simulator give the bits of mmasim, which gives the hardware's."""

import pytest
import torch
from scoring.instructions import BY_NAME, E4M3, F16, INSTRUCTIONS, operands

from closecall._core.matrix_units import ARCHITECTURES

pytest.importorskip("mmasim")
KINDS = ["normal", "positive", "wide", "tiny"]


@pytest.mark.parametrize("instruction", INSTRUCTIONS, ids=str)
def test_each_unit_gives_the_same_bits(instruction):
    for kind in KINDS:
        a, b = operands(kind, instruction.dtype, 96)
        assert instruction(a, b).equal(instruction.by_mmasim(a, b)), kind


@pytest.mark.parametrize(
    "instruction",
    [each for each in INSTRUCTIONS if each.dtype in (F16, E4M3) and each.family != "MFMA"],
    ids=str,
)
def test_a_float16_accumulator_gives_the_same_bits(instruction):
    for kind in KINDS:
        a, b = operands(kind, instruction.dtype, 96)
        assert instruction.with_float16_sum(a, b).equal(instruction.by_mmasim(a, b, F16)), kind


def test_runs_are_added_in_float32():
    hopper = BY_NAME["hopper-float8_e4m3fn"]
    a, b = operands("positive", E4M3, 320)
    runs = [hopper.by_mmasim(*pair) for pair in zip(a.split(128, 1), b.split(128), strict=True)]
    assert hopper(a, b, run=128).equal(sum(runs))


def test_a_batch_and_a_last_block_that_is_not_full():
    ampere = BY_NAME["ampere-float16"]
    a, b = torch.randn(3, 4, 21).half(), torch.randn(3, 21, 5).half()
    padded = torch.nn.functional.pad(a, (0, 11)), torch.nn.functional.pad(b, (0, 0, 0, 11))
    assert ampere(a, b).equal(torch.stack(list(map(ampere.by_mmasim, *padded))))


def test_three_passes_keep_about_21_bits():
    a, b = operands("positive", torch.float32, 8)
    exact = a.double() @ b.double()
    error = (BY_NAME["ampere-tf32"](a, b, passes=3) / exact - 1).abs().max()
    assert 2**-24 < error < 2**-19


def test_every_unit_of_the_table_is_checked():
    listed = {unit for units in ARCHITECTURES.values() for unit in units}
    assert listed == {each.unit for each in INSTRUCTIONS}
