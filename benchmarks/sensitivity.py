"""Halve and double each calibrated constant, and see which of them move a verdict.

    python sensitivity.py record FILE [--factor N] SCRIPT [ARGUMENTS]     or: -m pytest [ARGUMENTS]
    python sensitivity.py report FILE

`record` runs a benchmark or a test suite, and reaches each of its verdicts again with other
constants. FILE gathers the first verdict that each constant moves, over any number of runs.

All the constants that have moved nothing so far are scaled together, and bisected only if the
verdict moves. So a run takes some five times as long as usual, and misses a constant whose
effect another one cancels. A constant that moves nothing at --factor 100 either has no case to
speak for it: write one, or delete the constant.
"""

import argparse
import functools
import json
import os
import random
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from scoring.constants import constants
from snapshot import ENTRY_POINTS, run_command

from closecall._core.finding import Finding

WATCHED = (
    *(("closecall", name) for name in ENTRY_POINTS),
    ("closecall._workflows.pair.judge", "judge_comparison"),
    ("closecall._triage.infer", "infer"),
)
CALIBRATED = {str(each): each for each in constants() if each.mark == "Calibrated"}
SETTINGS = "CLOSECALL_SENSITIVITY"  # in the environment, so that pytest's own processes have them


def scaled(value, factor):
    if isinstance(value, dict):
        return {key: scaled(item, factor) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(scaled(item, factor) for item in value)
    return max(round(value * factor), 1) if isinstance(value, int) else value * factor


@functools.cache
def holders(module, name):
    """The module that defines a name, and those that have imported it."""
    value = getattr(import_module(module), name)
    ours = (each for key, each in sys.modules.items() if key.startswith("closecall"))
    imports = (each for each in ours if not name.startswith("_") and vars(each).get(name) is value)
    return value, {sys.modules[module], *imports}


def assign(module, name, change):
    value, modules = holders(module, name)
    for each in modules:
        setattr(each, name, change(value))


@contextmanager
def scaling(names, factor):
    places = [(CALIBRATED[name].module, CALIBRATED[name].name) for name in names]
    try:
        for place in places:
            assign(*place, lambda value: scaled(value, factor))
        yield
    finally:
        for place in places:
            assign(*place, lambda value: value)


def fields_of(result):
    """Of a verdict or a finding, to the digits that a report has."""
    tolerance = result.tolerance
    return {
        "kind": result.kind,
        "cause": result.cause,
        "confidence": result.firm if isinstance(result, Finding) else result.confidence,
        "where": result.where,
        "resolution": result.resolution and f"{result.resolution:.2g}",
        "tolerance": tolerance and (tolerance.rtol, tolerance.atol),
    }


def moves(call, usual, names, factor):
    """Each of these constants that changes the verdict by itself, with the change."""
    try:
        with scaling(names, factor):
            found = fields_of(call())
    except Exception as error:  # noqa: BLE001 - a constant out of its range may break anything
        found = usual | {"kind": type(error).__name__}
    if found == usual:
        return
    if len(names) > 1:
        for half in (names[: len(names) // 2], names[len(names) // 2 :]):
            yield from moves(call, usual, half, factor)
    elif fields_of(call()) == usual:  # else it varies by itself
        field = next(each for each in usual if found[each] != usual[each])
        change = f"{field}: {usual[field]} -> {found[field]}"
        yield {"constant": names[0], "factor": factor, "change": change}


def read(path):
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {row["constant"]: row for row in rows}


def watch(path, factor):
    for each in CALIBRATED.values():  # all of them, before any looks for its importers
        import_module(each.module)
    is_inside, order = False, random.Random(0)

    def watching(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            nonlocal is_inside
            if is_inside or kwargs.get("save"):
                return function(*args, **kwargs)
            is_inside, call = True, functools.partial(function, *args, **kwargs)
            try:
                usual = fields_of(result := call())
                for each in (1 / factor, factor):
                    names = sorted(CALIBRATED.keys() - read(path).keys())
                    order.shuffle(names)  # so that two which only act together are soon parted
                    for row in moves(call, usual, names, each) if names else ():
                        with path.open("a") as file:
                            print(json.dumps(row), file=file)
            finally:
                is_inside = False
            return result

        return wrapper

    for module, name in WATCHED:
        assign(module, name, watching)


def pytest_configure():
    path, factor = json.loads(os.environ[SETTINGS])
    watch(Path(path), factor)


def report(path):
    found = read(path)
    for name in CALIBRATED:
        row = found.get(name)
        print(f"{name}: " + (f"x{row['factor']:g} moves {row['change']}" if row else "nothing"))
    print(f"{len(found.keys() & CALIBRATED.keys())} of {len(CALIBRATED)} constants move a verdict")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("record", "report"))
    parser.add_argument("file", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.action == "report":
        return report(options.file)
    factor, command = 2.0, options.command
    if command[0] == "--factor":
        factor, command = float(command[1]), command[2:]
    os.environ[SETTINGS] = json.dumps([str(options.file.resolve()), factor])
    if command[:2] == ["-m", "pytest"]:
        folders = str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")
        os.environ |= {"PYTEST_PLUGINS": "sensitivity", "PYTHONPATH": os.pathsep.join(folders)}
    else:
        pytest_configure()
    return run_command(command)


if __name__ == "__main__":
    sys.exit(main())
