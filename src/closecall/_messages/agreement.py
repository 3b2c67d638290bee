"""The measurements that `closecall compare` adds to its verdicts, for the terminal and the page."""

import re
from collections import Counter

from .registry import Facts, count, number

SEVERITY = ("rounding", "ill-posed", "undecided", "precision-loss", "bug")

_CAUTION = {
    "rounding": "for these two arrays only; other inputs may need more",
    "undecided": "these would hide a fault of this size, if it is one",
    "precision-loss": "these would hide the loss",
    "bug": "these would hide the bug",
}


def tally(kinds: list[str]) -> str:
    amounts = Counter(kinds)
    listed = ", ".join(f"{amounts[kind]:,} {kind}" for kind in reversed(SEVERITY) if amounts[kind])
    return f"{count(len(kinds), 'array')}: {listed}"


def short_names(names: list[str]) -> list[str]:
    """Without the folder or the file that they all start with."""
    ends = [match.end() for match in re.finditer(r"[/\\:]", names[0])] if len(names) > 1 else []
    shared = [end for end in ends if all(name.startswith(names[0][:end]) for name in names)]
    return [name[max(shared, default=0) :] or name for name in names]


def bits(agreement: Facts | None) -> str:
    return "" if not agreement or agreement["bits"] is None else f"{agreement['bits']:.1f}"


def rows(agreement: Facts | None, kind: str) -> list[tuple[str, str]]:
    if not agreement or kind not in _CAUTION:
        return []
    if not agreement["passing"]:
        return [("passes at", "no tolerance, since NaN or infinity does not match")]
    if agreement["passing"] == [{"rtol": 0, "atol": 0}]:
        return [("agreement", "every element is equal")]
    pairs = (f"rtol={p['rtol']:.2g}, atol={p['atol']:.2g}" for p in agreement["passing"])
    return [
        ("agreement", f"{bits(agreement)} bits, by the norm of the whole array"),
        ("passes at", f"{' or '.join(pairs)} ({_CAUTION[kind]})"),
    ]


def magnitude_table(agreement: Facts | None) -> list[tuple[str, ...]]:
    """With its headings. Empty if it would tell nothing more than the verdict."""
    bands = agreement["by_magnitude"] if agreement else []
    if sum(band["total"] for band in bands) < 2 or not any(band["max_abs"] for band in bands):
        return []
    return [("|expected|", "elements", "largest error", "in own ulp"), *map(_band, bands)]


def _band(band: Facts) -> tuple[str, ...]:
    span = f"{number(band['from'], 3)} to {number(band['below'], 3)}" if band["below"] else "0"
    in_ulp = "" if band["max_ulp"] is None else number(band["max_ulp"])
    return span, f"{band['total']:,}", number(band["max_abs"]), in_ulp
