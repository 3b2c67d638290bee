"""Rules for the source that neither ruff nor import-linter can state."""

import ast
import re
from collections import defaultdict

from scoring.constants import PACKAGE, constants, sources

from closecall._messages.registry import MESSAGES


def nodes(kind, places=("",)):
    for path in sources(places):
        tree = ast.parse(path.read_text("utf-8"))
        yield from ((path.relative_to(PACKAGE), n) for n in ast.walk(tree) if isinstance(n, kind))


def test_each_class_name_has_one_meaning():
    homes = defaultdict(list)
    for path, node in nodes(ast.ClassDef):
        homes[node.name.lstrip("_")].append(str(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_each_number_that_can_change_a_verdict_says_where_it_came_from():
    assert [str(each) for each in constants() if each.mark is None] == []


def test_which_ops_are_alike_is_said_only_in_the_table():
    name = r"(node|\bn|whole)\.(name|source\.op)"
    by_hand = rf"{name} (not )?in [(\[{{]'|{name}\.(starts|ends)with|' (not )?in [\w.]*{name}"
    places = ("_program", "_analysis", "_workflows/pair", "_workflows/gradients", "_output")
    tests = ((path, ast.unparse(node)) for path, node in nodes(ast.Compare | ast.Call, places))
    assert [f"{path}: {text}" for path, text in tests if re.search(by_hand, text)] == []


def test_each_finding_and_note_has_its_words():
    position = {"Finding": 2, "Note": 0, "with_note": 0}
    used = {
        argument.value
        for _, call in nodes(ast.Call)
        if (at := position.get(ast.unparse(call.func).rpartition(".")[2])) is not None
        for argument in call.args[at : at + 1]
        if isinstance(argument, ast.Constant)
    }
    assert len(used) > 100
    assert used - MESSAGES.keys() == set()
