"""A probe recovers the arithmetic of simulated units and of real kernels, or says "unknown"."""

import json
import math

import numpy as np
import pytest
import torch
from command_line import in_process
from scoring.instructions import BY_NAME, E4M3, F16, F32, INSTRUCTIONS, operands

import closecall
from closecall._analysis.error_model.simulation import simulate
from closecall._core.formats import BFLOAT16, FLOAT16, FLOAT32
from closecall._core.matrix_units import parse_unit
from closecall._workflows.probe.probe import probe_device, probe_function

SMALL = (24, 128, 24)


def probe(function, dtype=F32, shape=SMALL):
    report = probe_function(function, [str(dtype)], "cpu", shape)
    assert report.probes[0]["contract"] == report.contract
    return report.probes[0]


def part(found, **expected):
    assert {key: found[key] for key in expected} == expected, found


def recovers(found, unit):
    part(found, accumulator_bits=unit.sum_bits, rounding=unit.rounding, block=unit.block)
    part(found, term_bits=unit.term_bits, reproduced=True)
    assert found["subnormal_operands"] == ("flushed" if unit.flushes else "kept")


@pytest.mark.parametrize("instruction", INSTRUCTIONS, ids=str)
def test_every_unit_is_recovered_and_its_contract_holds_for_longer_sums(instruction):
    found = probe(instruction, instruction.dtype)
    recovers(found, instruction.unit)
    assert found["operands"] == instruction.format.name
    assert instruction.architecture in found["architectures"]
    a, b = operands("positive", instruction.dtype, 1024)

    def judge(output):
        reference = lambda a, b: a.float() @ b.float()  # noqa: E731
        return closecall.judge(output, reference, (a, b), precision=found["contract"])

    assert judge(instruction(a, b))


@pytest.mark.slow
@pytest.mark.parametrize("instruction", INSTRUCTIONS, ids=str)
def test_every_unit_of_mmasim_is_recovered_through_a_16_bit_result(instruction):
    pytest.importorskip("mmasim")
    stored = F16 if instruction.dtype == F16 else torch.bfloat16
    found = probe(lambda a, b: instruction.by_mmasim(a, b).to(stored), instruction.dtype)
    recovers(found, instruction.unit)


@pytest.mark.parametrize(
    ("text", "format"),
    [
        ("float16:block=8:terms=19:sum=17:toward-zero", FLOAT16),
        ("float16:block=4", FLOAT16),
        ("float16:block=16:terms=25:sum=10", FLOAT16),
        ("bfloat16:block=32:toward-zero", BFLOAT16),
        ("bfloat16:block=2:pairwise:flush", BFLOAT16),
        ("bfloat16:block=8:sum=20:down", BFLOAT16),
        ("float32:up", FLOAT32),
    ],
)
def test_a_chip_with_no_name_gets_a_contract_that_allows_it_and_no_fault(text, format):
    unit, dtype = parse_unit(text), getattr(torch, format.name)

    def kernel(a, b):
        return simulate(unit, a, b, format).float()

    found = probe(kernel, dtype, (24, 160, 24))
    recovers(found, unit)
    assert (found["contract"], found["architectures"]) == (
        "default" if text == "float16:block=4" else text,
        [],
    )
    a, b = operands("positive", dtype, 1024)

    def judge(output):
        reference = lambda a, b: a.float() @ b.float()  # noqa: E731
        return closecall.judge(output, reference, (a, b), precision=found["contract"])

    assert judge(kernel(a, b))
    assert judge(kernel(a[:, :-32], b[:-32])).kind == "bug"


def test_promotion_is_seen_beside_the_unit():
    found = probe(lambda a, b: BY_NAME["hopper-float8_e4m3fn"](a, b, run=128), E4M3, (24, 512, 24))
    part(found, block=32, accumulator_bits=13, run=128, reproduced=True, contract="hopper")


def through(dtype):
    return lambda a, b: a.to(dtype).float() @ b.to(dtype).float()


def three_bfloat16_passes(a, b):
    x, y = a.bfloat16().float(), b.bfloat16().float()
    return (a - x).bfloat16().float() @ y + x @ (b - y).bfloat16().float() + x @ y


def rounded_tf32(a, b):
    a, b = (((x.view(torch.int32) + 0x1000) & -0x2000).view(F32) for x in (a, b))
    return a @ b


@pytest.mark.parametrize(
    ("kernel", "format", "rounding", "contract"),
    [
        (torch.mm, "float32", None, "default"),
        (rounded_tf32, "tf32", "nearest", "tf32"),
        (through(F16), "float16", "nearest", "matmul_operands=float16"),
        (through(torch.bfloat16), "bfloat16", "nearest", "matmul_operands=bfloat16"),
        (three_bfloat16_passes, "bfloat16x3", None, "matmul_operands=bfloat16x3"),
        (through(E4M3), "3 bits", "nearest", None),
    ],
)
def test_operand_formats(kernel, format, rounding, contract):
    part(probe(kernel), operands=format, operand_rounding=rounding, contract=contract)


def test_three_tf32_passes():
    found = probe(lambda a, b: BY_NAME["ampere-tf32"](a, b, passes=3))
    part(found, operands="tf32x3", block=4, term_bits=24, rounding="toward-zero")
    assert found["contract"].startswith("matmul_operands=tf32x3+tf32:")


def test_partial_sums_in_float16():
    def kernel(a, b):
        total = torch.zeros(len(a), b.shape[1], dtype=F16)
        for x, y in zip(a.float().split(16, 1), b.float().split(16), strict=True):
            total = (total + x @ y).half()
        return total

    part(probe(kernel, F16), partial_sum_bits=10, contract="float16:block=16:sum=10")


def test_tiles_with_another_order_do_not_hide_the_usual_one():
    def kernel(a, b):
        ampere = BY_NAME["ampere-float16"]
        return torch.cat([ampere(a[:16], b), ampere(a[16:].flip(1), b.flip(0))])

    part(probe(kernel, F16), block=8, order="fused", reversed=False, reproduced=False)


def loop(x, dtype=np.float32):
    return np.add.accumulate(np.asarray(x).astype(dtype), -1)[..., -1].astype(np.float32)


def halves(x):
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return x


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (loop, {"order": "sequential", "reversed": False, "contract": "default"}),
        (lambda x: loop(x.flip(-1)), {"order": "sequential", "reversed": True}),
        (halves, {"order": "pairwise", "block": 128, "accumulator_bits": 23}),
        (lambda x: loop(loop(x.view(-1, 16, 8).mT)), {"order": "interleaved", "lanes": 8}),
        (lambda x: loop(x, np.float64), {"accumulator_bits": 52, "contract": "default"}),
        (
            lambda x: loop(x, np.float16),
            {"accumulator_bits": 10, "contract": "accumulator=float16"},
        ),
    ],
)
def test_sums(kernel, expected):
    part(probe(kernel), op="sum", rounding="nearest", **expected)


def test_a_sum_that_truncates():
    def kernel(x):
        return simulate(
            parse_unit("sum:toward-zero"), x, torch.ones(x.shape[1], 1), FLOAT32
        ).float()

    part(probe(kernel), rounding="toward-zero", contract="sum:toward-zero")


def test_an_exact_sum_has_no_width_or_order_to_find():
    found = probe(lambda x: np.float32(math.fsum(x.tolist())))
    unknown = dict.fromkeys(["accumulator_bits", "rounding", "block", "order"], "unknown")
    part(found, **unknown, contract="default")


def test_an_order_that_varies_is_not_guessed():
    generator = torch.Generator().manual_seed(0)
    found = probe(lambda x: loop(x[:, torch.randperm(x.shape[1], generator=generator)]))
    part(found, order="varies", block="unknown", reproduced=False, contract="default")


def test_pytorch_on_the_cpu_keeps_the_default_contract():
    report = probe_device("cpu", ["float32", "float64"], SMALL)
    assert report.contract == "default"
    widths = [(each["op"], each["accumulator_bits"]) for each in report.probes]
    assert widths == [("matmul", 23), ("convolution", 23), ("sum", 23), ("matmul", 52)]


def test_jax_on_the_cpu_flushes():
    jax = pytest.importorskip("jax")
    found = probe(jax.jit(lambda a, b: a @ b))
    part(found, operands="float32", subnormal_results="flushed", contract="flush_to_zero=true")


KERNELS = """
import torch

def matmul(a, b):
    print("chatter")
    return a.bfloat16().float() @ b.bfloat16().float()

def product(a, b):
    return a * 2

def subtracts(a, b):
    return -(a @ b)

def raises(a, b):
    raise RuntimeError("no kernel for that")

number = 3
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNELS)
    return lambda words: in_process("probe", *words.split(), cwd=tmp_path)


def test_the_command_prints_a_table_or_json_whose_contract_is_accepted(run):
    result = run("kernel.py:matmul --dtype float32 --json")
    contract = json.loads(result.stdout)["contract"]
    assert (result.returncode, contract) == (0, "matmul_operands=bfloat16")
    a, b = torch.randn(2, 32, 32)
    assert closecall.judge(through(torch.bfloat16), torch.mm, (a, b), precision=contract)
    text = run("kernel.py:matmul").stdout
    assert "operands     bfloat16, rounded" in text and text.endswith(f"Contract: {contract}\n")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("kernel.py", "probe takes file.py:name"),
        ("absent.py:matmul", "absent.py is not a file"),
        ("kernel.py:matmull", "did you mean 'matmul'"),
        ("kernel.py:number", "is not a function"),
        ("kernel.py:product", "of shape (64, 256)"),
        ("kernel.py:subtracts", "does not return a @ b"),
        ("kernel.py:raises", "no kernel for that"),
        ("kernel.py:matmul --dtype int8", "--dtype cannot be 'int8'"),
        ("--device nowhere", "'nowhere' cannot be used"),
        ("--shape 64,64", "M,K,N"),
        ("--shape 64,100000,64", "K from 16 to 4096"),
    ],
)
def test_an_unusable_input_is_named(run, words, said):
    result = run(f"{words} --json")
    assert result.returncode == 2 and said in result.stderr
    assert json.loads(result.stdout)["contract"] is None
