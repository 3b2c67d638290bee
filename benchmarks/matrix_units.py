"""Judge products from simulated matrix units, correct and with planted faults.

    python matrix_units.py [--only SUBSTRING] [--depths K...] [--seed N] [--part correct|faults]

The simulator gives the bits of mmasim (tests/units/test_simulation.py). The judge has it too, so
half of the correct kernels take their terms in an order or in runs that it does not replay.

The exit status is 0 if no correct product is a bug under any contract, none is a loss under its own
or under one that a report names, and each architecture's contract passes at most 3% of faults.
"""

import argparse
import itertools
import sys
from collections import Counter, defaultdict

import torch
from scoring.instructions import BF16, F32, INSTRUCTIONS, operands

import closecall

MAX_FAULTS_PASSED = 0.03
OTHER_CONTRACTS = ("strict", "cuda", "tf32", "tpu", "volta", "blackwell", "cdna2", "cdna3")


def judge(output, a, b, precision):
    def reference(a, b):
        return (a.float() @ b.float()).to(output.dtype)

    return closecall.judge(output, reference, (a, b), precision=precision)


def stored_dtypes(instruction, kind):
    narrow = instruction.dtype if instruction.dtype.itemsize > 1 else BF16
    return [F32] if kind == "tiny" else list(dict.fromkeys([F32, narrow]))


def own_contract(instruction, passes=1):
    operands = "" if instruction.dtype != F32 else "+tf32" if passes == 1 else "+tf32x3"
    return f"cuda+{instruction.architecture}{operands}"


def correct_kernels(instruction, a, b):
    """Each with the number of its passes."""
    depth, order = len(b), torch.randperm(len(b), generator=torch.Generator().manual_seed(0))
    yield "whole", instruction(a, b), 1
    yield "shuffled", instruction(a.float()[:, order], b.float()[order]), 1
    if depth > 128:
        yield "promoted", instruction(a, b, run=128), 1
        yield "uneven-split", instruction(a, b, run=depth * 13 // 16), 1
    if instruction.dtype == F32:
        yield "three-passes", instruction(a, b, passes=3), 3


def faulty_kernels(instruction, a, b):
    depth = len(b)
    for name, run in {"whole": None, **({"promoted": 128} if depth > 128 else {})}.items():
        for lost in (1, 8, 32):
            yield f"{name}, last {lost} lost", instruction(a[:, :-lost], b[:-lost], run=run), "bug"
        for factor in (0.98, 1.02):
            yield f"{name}, times {factor}", instruction(a, b, run=run) * factor, "bug"
    if instruction.dtype not in (F32, BF16):
        yield "float16 accumulator", instruction.with_float16_sum(a, b).float(), "precision-loss"


def settings(options, kinds):
    for instruction, depth, kind in itertools.product(INSTRUCTIONS, options.depths, kinds):
        name = f"{instruction}/{depth}/{kind}"
        if options.only in name:
            yield (
                name,
                instruction,
                kind,
                operands(kind, instruction.dtype, depth, 16, options.seed),
            )


def score_correct(options):
    kinds, wrong, others = defaultdict(Counter), 0, itertools.cycle(OTHER_CONTRACTS)
    for name, instruction, kind, (a, b) in settings(options, ("normal", "positive", "tiny")):
        for kernel, output, passes in correct_kernels(instruction, a, b):
            for dtype in stored_dtypes(instruction, kind):
                rows = {"own": own_contract(instruction, passes), "default": "default"}
                pending = [*rows.items(), ("another", next(others))]
                for row, contract in pending:
                    verdict = judge(output.to(dtype), a, b, contract)
                    kinds[row][verdict.kind] += 1
                    if row == "default" and (named := verdict.evidence.get("fitting_contract")):
                        pending.append(("named", named))
                    must_pass = row in ("own", "named")
                    if verdict.kind == "bug" or (must_pass and verdict.kind == "precision-loss"):
                        wrong += 1
                    if not verdict and (must_pass or verdict.kind != "precision-loss"):
                        print(f"{name}/{kernel}/{dtype} under {contract}: {said(verdict)}")
    for row, counts in kinds.items():
        print(f"correct, under {row} contract: {counts.total()} judged, {dict(counts)}")
    return not wrong


def score_faults(options):
    kinds = defaultdict(Counter)
    for name, instruction, kind, (a, b) in settings(options, ("normal", "positive")):
        for kernel, output, truth in faulty_kernels(instruction, a, b):
            for dtype in stored_dtypes(instruction, kind):
                verdict = judge(output.to(dtype), a, b, own_contract(instruction))
                outcome = "right kind" if verdict.kind == truth else verdict.kind
                kinds[instruction.architecture][outcome] += 1
                if verdict.kind != truth:
                    print(f"{name}/{kernel}/{dtype}: {said(verdict)}")
    for architecture, counts in kinds.items():
        share = counts["rounding"] / counts.total()
        print(f"faults on {architecture}: {counts.total()}, {share:.1%} passed, {dict(counts)}")
    return all(each["rounding"] <= MAX_FAULTS_PASSED * each.total() for each in kinds.values())


def said(verdict):
    return f"{verdict.kind} ({verdict.confidence}). {verdict.summary}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="a part of a name such as hopper-tf32/512/tiny")
    parser.add_argument("--depths", type=int, nargs="+", default=[64, 512, 4096])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", choices=["correct", "faults"])
    options = parser.parse_args()
    parts = {"correct": score_correct, "faults": score_faults}
    met = [score(options) for name, score in parts.items() if options.part in (None, name)]
    print("PASS" if all(met) else "FAIL")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
