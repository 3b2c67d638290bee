"""Score closecall.judge on PyTorch's own OpInfo samples.

    python opinfo.py [--samples N] [--ops A,B] [--dtypes A,B] [--shard I/N] [--seed N]
                     [--no-faults] [--json FILE] [--verbose]

Each op's CPU output is judged against the op itself, in each dtype that it supports.
Only samples with no defined answer are left out, and they are counted. Each floating
output is then judged again with a planted fault, wherever that changes a finite value:

    scaled     times 1 + max(64 unit roundoffs, 2^-12)
    element    one element replaced by a clearly different value
    bfloat16   float32 passed through bfloat16

The exit status is 0 when closecall never raises, calls at least 99% of the untouched
outputs rounding, and calls at least 95% of each fault a bug or a precision loss.
"""

import argparse
import json
import math
import statistics
import sys
import time
import traceback
import warnings
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from scoring.op_choice import add_options, choose_ops, names
from scoring.op_samples import NoAnswer, isolated, samples
from scoring.planting import FAULTS, faults_for, plant

MIN_ROUNDING = 0.99
MIN_CAUGHT = 0.95
FAULT_KINDS = ("bug", "precision-loss")
DTYPES = ("float32", "bfloat16", "float64", "float16", "complex64")
MOST_MISSED = 25


@dataclass
class Answer:
    op: str
    dtype: str
    sample: int
    fault: str | None
    kind: str = "exception"
    cause: str | None = None
    summary: str = ""
    resolution: float | None = None
    fallback_ops: list[str] = field(default_factory=list)
    seconds: float = 0.0


def ask(judge, sample, output, fault=None):
    dtype = str(sample.dtype).removeprefix("torch.")
    answer = Answer(sample.op.full_name, dtype, sample.index, fault)
    output = isolated(output)
    args, kwargs = sample.fresh_arguments()
    start = time.perf_counter()
    try:
        verdict = judge(output, sample.op.op, args, kwargs)
    except Exception as error:  # noqa: BLE001 - a crash is an answer, and is scored
        frame = traceback.extract_tb(error.__traceback__)[-1]
        answer.cause = type(error).__name__
        answer.summary = f"{str(error)[:200]} ({Path(frame.filename).name}:{frame.lineno})"
    else:
        answer.kind, answer.summary = str(verdict.kind), verdict.summary
        answer.cause = verdict.cause and str(verdict.cause)
        answer.resolution = verdict.resolution
        answer.fallback_ops = sorted(map(str, verdict.evidence.get("fallback_ops", [])))
    answer.seconds = time.perf_counter() - start
    return answer


def ask_all(judge, ops, options):
    """Give the answers, and for each reason the count of samples left out by op."""
    answers, left_out = [], defaultdict(Counter)
    for op in ops:
        if options.verbose:
            print(op.full_name, file=sys.stderr, flush=True)
        dtypes = [getattr(torch, name) for name in options.dtypes]
        for dtype in (d for d in dtypes if op.supports_dtype(d, "cpu")):
            for sample in samples(op, dtype, options.samples, options.seed):
                try:
                    output = sample.output()
                except NoAnswer as reason:
                    left_out[str(reason)][op.full_name] += 1
                    continue
                answers.append(ask(judge, sample, output))
                for fault in () if options.no_faults else faults_for(dtype):
                    if (spoilt := plant(fault, output, sample.seed)) is not None:
                        answers.append(ask(judge, sample, spoilt, fault))
    return answers, left_out


# The report


def fraction(count, total):
    return f"{count}/{total} ({count / total:.1%})" if total else "-"


def listing(counter, limit=None):
    return ", ".join(f"{name} {count}" for name, count in counter.most_common(limit))


def print_groups(title, answers):
    groups = defaultdict(list)
    for answer in answers:
        groups[answer.op, answer.dtype, answer.kind, answer.cause].append(answer)
    print(f"\n{title}: {len(answers)}")
    for (op, dtype, kind, cause), group in groups.items():
        first = group[0]
        example = f"sample {first.sample}" + (f" with {first.fault} fault" if first.fault else "")
        summary = " ".join(first.summary.split())
        print(f"  {op} {dtype}: {len(group)} {kind}, {cause or '-'}; {example}: {summary}")


def print_coverage(clean):
    passes = [a for a in clean if a.kind == "rounding" and a.resolution is not None]
    print()
    for dtype in dict.fromkeys(a.dtype for a in passes):
        found = [a.resolution for a in passes if a.dtype == dtype and not math.isnan(a.resolution)]
        if found:
            print(f"median resolution, {dtype}: {statistics.median(found):.2g}")
    uses = {(a.op, name) for a in clean for name in a.fallback_ops}
    share = fraction(len({op for op, _ in uses}), len({a.op for a in clean}))
    print(f"ops that used the fallback: {share}")
    if uses:
        counts = Counter(name for _, name in sorted(uses))
        print(f"  ATen ops, by the number of ops that reach them: {listing(counts)}")


def print_faults(answers):
    """Give each fault's (caught, planted) pair."""
    rates = {}
    for fault in FAULTS:
        if planted := [a for a in answers if a.fault == fault]:
            missed = [a for a in planted if a.kind not in FAULT_KINDS]
            rates[fault] = (len(planted) - len(missed), len(planted))
            print(f"\n{fault}: caught {fraction(*rates[fault])}")
            if missed:
                print(f"  missed as: {listing(Counter(a.kind for a in missed))}")
                ops = Counter(f"{a.op}/{a.dtype}" for a in missed)
                print(f"  most misses: {listing(ops, MOST_MISSED)}")
    return rates


def report(answers, left_out):
    print(f"left out: {sum(ops.total() for ops in left_out.values())} samples")
    for reason, ops in left_out.items():
        print(f"  {reason}, {ops.total()}: {listing(ops)}")
    clean = [a for a in answers if a.fault is None]
    crashes = [a for a in answers if a.kind == "exception"]
    print_groups("exceptions", crashes)
    print_groups("not rounding", [a for a in clean if a.kind not in ("rounding", "exception")])
    print_coverage(clean)
    rates = print_faults(answers)
    seconds = Counter()
    for answer in answers:
        seconds[answer.op] += answer.seconds
    slowest = ", ".join(f"{op} {s:.1f}" for op, s in seconds.most_common(5))
    print(f"\n{seconds.total():.0f} s in the judge; slowest: {slowest}")

    rounding = sum(a.kind == "rounding" for a in clean)
    passed = (
        bool(clean)
        and not crashes
        and rounding / len(clean) >= MIN_ROUNDING
        and all(caught / planted >= MIN_CAUGHT for caught, planted in rates.values())
    )
    figures = [f"exceptions {len(crashes)}", f"rounding {fraction(rounding, len(clean))}"]
    figures += [f"{fault} caught {fraction(*rate)}" for fault, rate in rates.items()]
    print(f"closecall: {', '.join(figures)}: {'PASS' if passed else 'FAIL'}")
    return passed


def write_json(path, answers, left_out):
    text = json.dumps({"left_out": left_out, "answers": [asdict(a) for a in answers]})
    strict = json.loads(text, parse_constant=lambda _: None)  # NaN and inf become null
    path.write_text(json.dumps(strict, indent=1) + "\n")


# The command line


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_options(parser)
    add = parser.add_argument
    add("--dtypes", type=names, default=DTYPES[:2], metavar="A,B", help=", ".join(DTYPES))
    add("--no-faults", action="store_true")
    add("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.dtypes) - set(DTYPES):
        parser.error(f"unknown dtype: {', '.join(sorted(unknown))}")
    return options


def main():
    options = parse_arguments()
    torch.set_num_threads(1)  # so that outputs do not depend on the number of cores
    try:
        from closecall import judge
    except ImportError as error:
        sys.exit(str(error))
    ops = choose_ops(options.ops, options.shard)
    warnings.simplefilter("ignore")  # many samples exercise deprecated forms
    answers, left_out = ask_all(judge, ops, options)
    if options.json:
        write_json(options.json, answers, left_out)
    return 0 if report(answers, left_out) else 1


if __name__ == "__main__":
    sys.exit(main())
