"""Put a case to closecall, and to its peers: the checks that people use today."""

import math
import time
from dataclasses import dataclass
from functools import partial

import torch

from .marking import copies, run, run_float64, timed, widen

LOOSE = {"float64": 1e-7, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
TOLERANCE_GRID = [0.0] + [10 ** (power / 4) for power in range(-64, 5)]


@dataclass
class Answer:
    kind: str
    seconds: float = 0.0
    cause: str | None = None
    note: str = ""


def ask_closecall(judge, case):
    outputs = copies(case.outputs)
    actual = outputs[0] if len(outputs) == 1 else outputs
    args = copies(case.args)
    start = time.perf_counter()
    try:
        verdict = judge(actual, case.reference, args, precision=case.precision)
        answer = Answer(verdict.kind, cause=verdict.cause, note=verdict.summary)
    except Exception as error:  # noqa: BLE001 - a crash is an answer, and is scored
        answer = Answer("exception", note=repr(error)[:160])
    answer.seconds = time.perf_counter() - start
    return answer


def ask_peer(passes, case):
    """A peer only passes or fails; a failure is read as `bug`."""
    passed, seconds = timed(passes, case)
    return Answer("rounding" if passed else "bug", seconds)


def is_close(actual, expected, **tolerances):
    try:
        torch.testing.assert_close(actual, expected, **tolerances)
    except AssertionError:
        return False
    return True


def default_same_dtype(case):
    return is_close(case.outputs, run(case.reference, case.args))


def default_float64(case):
    exact = run_float64(case.reference, case.args)
    pairs = zip(case.outputs, exact, strict=True)
    return all(is_close(output, e.to(output.dtype)) for output, e in pairs)


def loosened(case):
    tolerance = LOOSE[case.dtype]
    expected = run(case.reference, case.args)
    return is_close(case.outputs, expected, atol=tolerance, rtol=tolerance)


def twice_the_reference_error(case):
    native = run(case.reference, case.args)
    exact = run_float64(case.reference, case.args)
    return all(
        (widen(output) - e).abs().max() <= 2 * (widen(n) - e).abs().max()
        for output, n, e in zip(case.outputs, native, exact, strict=True)
    )


def dynamo_same(same, case):
    native = run(case.reference, case.args)
    exact = run_float64(case.reference, case.args)
    return same(native, case.outputs, exact, log_error=lambda *_: None)


def needed_atols(case):
    """For each rtol of the grid, the least atol that passes against float64."""
    pairs = zip(case.outputs, case.exact, strict=True)
    error = torch.cat([(widen(output) - e).abs().flatten() for output, e in pairs])
    error = error.nan_to_num(nan=math.inf, posinf=math.inf)
    size = torch.cat([e.abs().flatten() for e in case.exact])
    return torch.stack([(error - rtol * size).max() for rtol in TOLERANCE_GRID])


def hindsight(cases):
    """Per dtype, the (atol, rtol) with the fewest false alarms plus clear misses."""
    atols = torch.tensor(TOLERANCE_GRID, dtype=torch.float64)
    passed, chosen = {}, {}
    for dtype in sorted({case.dtype for case in cases}):
        group = [case for case in cases if case.dtype == dtype]
        passes = [needed_atols(case)[None] <= atols[:, None] for case in group]
        cost = sum(
            {"correct": ~p * 1000, "clear": p * 1000, "faint": p * 1}[case.mark]
            for case, p in zip(group, passes, strict=True)
        )
        row, column = divmod(cost.argmin().item(), len(TOLERANCE_GRID))
        chosen[dtype] = {"atol": TOLERANCE_GRID[row], "rtol": TOLERANCE_GRID[column]}
        passed |= {c.name: p[row, column] for c, p in zip(group, passes, strict=True)}
    kinds = ["rounding" if passed[case.name] else "bug" for case in cases]
    return [Answer(kind, math.nan) for kind in kinds], chosen


def ask_peers(cases):
    from torch._dynamo.utils import same  # slow to import, and only the peers need it

    peers = {
        "assert_close, same dtype": default_same_dtype,
        "assert_close, float64": default_float64,
        "loosened tolerance": loosened,
        "2x the reference's error": twice_the_reference_error,
        "dynamo same()": partial(dynamo_same, same),
    }
    answers = {name: [ask_peer(p, c) for c in cases] for name, p in peers.items()}
    answers["best tolerance, hindsight"], chosen = hindsight(cases)
    for dtype, pair in chosen.items():
        print(f"hindsight {dtype}: atol {pair['atol']:.1e}, rtol {pair['rtol']:.1e}")
    return answers
