"""Every complete example in the README and the manual runs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


# Others' faults come and go with their versions and with the processor.
MENDED = pytest.mark.xfail(raises=(AssertionError, pytest.fail.Exception), reason="fault is gone")
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}", marks=[MENDED] * ("found-in" in page.stem))
    for page in PAGES
    for number, code in enumerate(blocks(page, "python"))
    if code.startswith("import")
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code):
    exec(compile(code, "example", "exec"), {"__name__": "example"})


def apply(diff, package):
    for name, edit in re.findall(r"^--- (\S+)\n((?:[ +].*\n)+)", diff, re.M):
        file = package / name
        lines = file.read_text("utf-8").splitlines() if file.exists() else []
        at = len(lines)
        for line in edit.splitlines():
            if line.startswith("+"):
                lines.insert(at, line[1:])
            else:
                at = lines.index(line[1:])
            at += 1
        file.write_text("\n".join(lines), "utf-8")


def test_the_edits_that_extend_closecall_work(tmp_path):
    page = ROOT / "docs" / "architecture.md"
    package = shutil.copytree(ROOT / "src" / "closecall", tmp_path / "closecall")
    for diff in blocks(page, "diff"):
        apply(diff, package)
    prelude = "import json, subprocess, sys, torch, closecall\ntorch.manual_seed(0)\n"
    run = subprocess.run(
        [sys.executable, "-c", prelude + "".join(blocks(page, "python"))],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
