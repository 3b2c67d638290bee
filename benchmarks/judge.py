"""Score closecall.judge, and the checks people use today, on kernels of known truth.

    python judge.py [--cases FOLDER] [--seeds N...] [--only SUBSTRING]
                      [--judge closecall|peers|all] [--json FILE] [--audit]

Each file in the cases folder yields problems: inputs, a reference, many correct
implementations and a few faulty ones. A case is one implementation of one problem.
A judge sees only the case's outputs, the reference, the inputs and the precision.

A fault is `clear` when its error against float64 is at least 4 times that of every
correct implementation, over the whole tensor or in some row, column or element (see
Yardstick in scoring/marking.py); otherwise it is `faint`. No judge takes part in that
marking.

The exit status is 0 when closecall has at most 0.5% false alarms, misses at most 1% of
the clear faults, names the right kind for at least 90% of the faults it catches, and the
right format for at least 85% of the precision losses it recognises (TF32 and float16
have the same width, and count as one). Several seeds are pooled.
With --judge peers it is 0. --audit checks the cases themselves instead of a judge.
"""

import argparse
import json
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from scoring.judges import ask_closecall, ask_peers
from scoring.marking import audit, build_cases, load_problems

MAX_FALSE_ALARMS = 0.005
MAX_CLEAR_MISSED = 0.01
MIN_RIGHT_KIND = 0.90
MIN_RIGHT_FORMAT = 0.85
FAULT_KINDS = ("bug", "precision-loss")


def complaint(case, answer):
    if case.truth == "rounding":
        return None if answer.kind == "rounding" else "false alarm"
    if answer.kind not in FAULT_KINDS:
        return f"{case.mark} missed"
    return None if answer.kind == case.truth else "wrong kind"


def same_format(first, second):
    return first == second or {first, second} == {"tf32", "float16"}


def tally(cases, answers):
    """Give each rate as a (count, total) pair, and the times."""
    pairs = list(zip(cases, answers, strict=True))
    marks = Counter(case.mark for case in cases)
    wrong = Counter(complaint(case, answer) for case, answer in pairs)
    caught = sum(c.truth != "rounding" and a.kind in FAULT_KINDS for c, a in pairs)
    losses = [(c.cause, a.cause) for c, a in pairs if c.truth == a.kind == "precision-loss"]
    return {
        "false_alarms": (wrong["false alarm"], marks["correct"]),
        "clear_missed": (wrong["clear missed"], marks["clear"]),
        "faint_missed": (wrong["faint missed"], marks["faint"]),
        "right_kind": (caught - wrong["wrong kind"], caught),
        "right_format": (sum(same_format(*causes) for causes in losses), len(losses)),
        "seconds": sum(answer.seconds for answer in answers),
        "ratio": statistics.median(a.seconds / c.exact_seconds for c, a in pairs),
    }


def meets_bar(score):
    def rate(key, empty):
        count, total = score[key]
        return count / total if total else empty

    return (
        rate("false_alarms", 0) <= MAX_FALSE_ALARMS
        and rate("clear_missed", 0) <= MAX_CLEAR_MISSED
        and rate("right_kind", 1) >= MIN_RIGHT_KIND
        and rate("right_format", 1) >= MIN_RIGHT_FORMAT
    )


def fraction(count, total):
    return f"{count}/{total} ({count / total:.1%})" if total else "-"


RATES = ("false_alarms", "clear_missed", "faint_missed", "right_kind", "right_format")


def print_table(scores):
    header = "".join(f"{key.replace('_', ' '):>18}" for key in RATES)
    print(f"\n{'judge':26}{header}{'seconds':>9}{'x float64':>11}")
    for name, score in scores.items():
        rates = "".join(f"{fraction(*score[key]):>18}" for key in RATES)
        times = f"{score['seconds']:9.1f}{score['ratio']:11.1f}".replace("nan", "  -")
        print(f"{name:26}{rates}{times}")


def print_mistakes(cases, answers):
    for case, answer in zip(cases, answers, strict=True):
        if problem := complaint(case, answer):
            print(
                f"{problem:13}{case.name}: said {answer.kind}, is {case.truth}"
                f" (error {case.standout:.3g}x the worst correct) {answer.note}"
            )


def write_json(path, seeds, cases, answers, scores):
    fields = (
        "name",
        "family",
        "dtype",
        "precision",
        "truth",
        "cause",
        "mark",
        "standout",
    )
    rows = [
        {field: getattr(case, field) for field in fields}
        | {"answers": {name: vars(given[i]) for name, given in answers.items()}}
        for i, case in enumerate(cases)
    ]
    text = json.dumps({"seeds": seeds, "scores": scores, "cases": rows}, default=str)
    strict = json.loads(text, parse_constant=lambda _: None)  # NaN and inf become null
    path.write_text(json.dumps(strict, indent=1) + "\n")


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = Path(__file__).parent / "kernel_cases"
    parser.add_argument("--cases", type=Path, default=default, metavar="FOLDER")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], metavar="N")
    parser.add_argument("--only", default="", metavar="SUBSTRING")
    parser.add_argument("--judge", choices=("closecall", "peers", "all"), default="all")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--audit", action="store_true")
    return parser.parse_args()


def main():
    options = parse_arguments()
    sys.dont_write_bytecode = True
    torch.set_num_threads(1)  # so that outputs do not depend on the number of cores
    problems = (
        (problem, seed)
        for seed in options.seeds
        for problem in load_problems(options.cases.resolve(), seed, options.only)
    )
    if options.audit:
        return 0 if audit(problem for problem, _ in problems) else 1
    if options.judge != "peers":
        try:
            from closecall import judge
        except ImportError as error:
            sys.exit(f"{error}; --judge peers runs without closecall")

    start = time.process_time()
    cases = [case for problem, seed in problems for case in build_cases(problem, seed)]
    cases = [case for case in cases if options.only in case.name]
    if not cases:
        sys.exit("no case matches")
    marks = Counter(case.mark for case in cases)
    print(
        f"{len(cases)} cases: {marks['correct']} correct, {marks['clear']} clear and"
        f" {marks['faint']} faint faults;"
        f" built in {time.process_time() - start:.0f} s of CPU"
    )

    answers = ask_peers(cases) if options.judge != "closecall" else {}
    if options.judge != "peers":
        answers["closecall"] = [ask_closecall(judge, case) for case in cases]
        print_mistakes(cases, answers["closecall"])
    scores = {name: tally(cases, given) for name, given in answers.items()}
    print_table(scores)
    if options.json:
        write_json(options.json, options.seeds, cases, answers, scores)
    if options.judge == "peers":
        return 0
    score = scores["closecall"]
    rates = ", ".join(f"{k.replace('_', ' ')} {fraction(*score[k])}" for k in RATES)
    outcome = "PASS" if meets_bar(score) else "FAIL"
    print(f"\nclosecall: {rates}, {score['ratio']:.1f}x float64: {outcome}")
    return 0 if meets_bar(score) else 1


if __name__ == "__main__":
    sys.exit(main())
