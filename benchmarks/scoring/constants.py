"""The package's named numbers, each with the mark that says where it came from."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

import closecall

PACKAGE = Path(closecall.__file__).parent
MARKS = ("Derived", "Cited", "Calibrated", "Budget")
# Where a number can change a verdict. The others lay out, read or write.
DECIDING = (
    *("_core/thresholds.py", "_arrays/compare", "_program", "_analysis", "_triage/infer"),
    *("_workflows/judge.py", "_workflows/gradients", "_workflows/locate", "_workflows/pair"),
    *("_workflows/sweep/worker", "_workflows/verify", "_workflows/checker.py", "_plugin/audit.py"),
)


@dataclass(frozen=True)
class Constant:
    module: str
    name: str
    mark: str | None

    def __str__(self):
        return f"{self.module.removeprefix('closecall.')}.{self.name}"


def sources(places=("",)):
    for place in (PACKAGE / each for each in places):
        assert place.exists(), place
        yield from [place] if place.is_file() else sorted(place.rglob("*.py"))


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


def assignments(path):
    """Each assignment at the top of a module, with the names that it binds."""
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            yield node, [each.id for each in ast.walk(target) if isinstance(each, ast.Name)]


def constants():
    for path in sources(DECIDING):
        lines = path.read_text("utf-8").splitlines()
        for node, names in assignments(path):
            if _holds_a_number(node.value):
                mark = _mark(lines, node)
                yield from (Constant(module_of(path), n, mark) for n in names if n.isupper())


def _holds_a_number(node):
    if isinstance(node, ast.Lambda | ast.Subscript):  # a formula, or an index
        return False
    is_number = isinstance(node, ast.Constant) and type(node.value) in (int, float)
    return is_number or any(map(_holds_a_number, ast.iter_child_nodes(node)))


def _mark(lines, node):
    """From the start of the comment above the assignment, or beside it."""
    first = node.lineno - 1
    while lines[first - 1].startswith("#"):
        first -= 1
    found = re.search(rf"# ({'|'.join(MARKS)}): ", lines[first])
    return found and found[1]
