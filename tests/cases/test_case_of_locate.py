"""The case that `locate` saves: its script, and its page."""

import html
import re

import torch
from torch import nn

import closecall


def save(folder, dtype, slope):
    torch.manual_seed(0)
    port, original = (nn.Sequential(nn.Tanh(), nn.LeakyReLU(each)) for each in (slope, 0.3))
    x = torch.randn(16, 32).to(dtype)
    assert closecall.locate(port, original, x, save=folder).kind == "bug"


def test_a_fault_below_rounding_fails_no_right_output_and_the_script_says_so(tmp_path, run_script):
    save(tmp_path, torch.bfloat16, 0.3002)
    shown = run_script(tmp_path)
    assert (shown.status, "does not show the fault" in shown.output) == (0, True)
    assert "should be under" not in shown.output


def test_the_same_fault_shows_in_float32(tmp_path, run_script):
    save(tmp_path, torch.float32, 0.3002)
    shown = run_script(tmp_path)
    assert (shown.status, "does not show the fault" in shown.output) == (1, False)
    assert not shown.names["show"](
        "", shown.names["load"]("expected"), shown.names["exact_result"]()
    )


def test_the_page_keeps_the_table_of_layers_in_lines_and_columns(tmp_path, python):
    save(tmp_path / "case", torch.float32, 0.4)
    python("closecall", "compare", "case", "--html", "page.html", cwd=tmp_path)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    table = html.unescape(re.search(r'columns">(.*?)</dd>', page, re.DOTALL)[1]).split("\n")
    assert [row.split()[0] for row in table] == ["module", "0", "1"]
    assert table[2].endswith("<- bug")
