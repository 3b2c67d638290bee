"""Record every verdict that a benchmark gets, and compare two such records.

    python snapshot.py record FILE SCRIPT [ARGUMENTS]     or: record FILE -m MODULE [ARGUMENTS]
    python snapshot.py compare BEFORE AFTER [--whole]

Record before a change that should leave behaviour alone, and again after it. `compare` looks at
kind, cause, confidence and place; with --whole, at every field and the report's text too. It also
reads the results that `--json` and `--closecall-json` write, and exits 1 if anything differs.
"""

import argparse
import functools
import json
import os
import runpy
import sys
from collections import Counter
from pathlib import Path

import closecall

ENTRY_POINTS = ("judge", "judge_gradients", "locate", "compare")
PINNED = ("kind", "cause", "confidence", "where")


def record(path, command):
    calls = Counter()

    def recording(function, file):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition("/")[2]
            calls[test] += 1
            key = f"{test} {function.__name__} {calls[test]}".strip()
            verdict = function(*args, **kwargs)
            row = {"key": key, **verdict.to_dict(), "report": str(verdict)}
            print(json.dumps(row), file=file, flush=True)
            return verdict

        return wrapper

    with path.open("w") as file:
        for name in ENTRY_POINTS:
            setattr(closecall, name, recording(getattr(closecall, name), file))
        run_command(command)


def run_command(command):
    """As `python` would, but in this process."""
    if command[0] == "-m":
        sys.argv = command[1:]
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = command, str(Path(command[0]).resolve().parent)
        runpy.run_path(command[0], run_name="__main__")


def read(path):
    if path.suffix == ".json":
        failures = json.loads(path.read_text())["failures"]
        return {f"{row['test']} {index}": row for index, row in enumerate(failures)}
    return {row["key"]: row for row in map(json.loads, path.read_text().splitlines())}


def differences(before, after, path=""):
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            if key != "traceback":  # it names our own files and lines
                values = (each.get(key, "(absent)") for each in (before, after))
                yield from differences(*values, f"{path}.{key}")
    elif before != after:
        yield f"{path}: {before!r:.300} -> {after!r:.300}"


def compare(before, after, whole):
    changed = 0
    for key in before | after:
        rows = [each.get(key) for each in (before, after)]
        if not whole:
            rows = [row and {field: row[field] for field in PINNED} for row in rows]
        if found := list(differences(*rows)):
            changed += 1
            print(key, *found, sep="\n  ")
    print(f"{changed} of {len(before | after)} verdicts differ")
    return int(changed > 0)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="action", required=True)
    recorder = commands.add_parser("record")
    recorder.add_argument("file", type=Path)
    recorder.add_argument("command", nargs=argparse.REMAINDER)
    comparer = commands.add_parser("compare")
    comparer.add_argument("files", type=Path, nargs=2)
    comparer.add_argument("--whole", action="store_true")
    options = parser.parse_args()
    if options.action == "record":
        return record(options.file, options.command)
    return compare(*map(read, options.files), options.whole)


if __name__ == "__main__":
    sys.exit(main())
