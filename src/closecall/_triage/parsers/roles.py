"""The role of a number, from the words of its label in any order. labels.py has the words."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise

from .labels import METRICS, WORDS

_MAX_LABEL = 12  # words
_MAX_GAP = 5  # words that only say what was compared, as in "max error between host and device"
_TERMS = "ALLOWED LIMIT MAX MEAN ABS REL ERROR LINF ULP COUNT WRONG"
_KINDS = (frozenset({"MAX", "MEAN"}), frozenset({"ABS", "REL", "ULP"}))
_BUT_EXPECTED = r"(?:[^\s#;]+ ){0,5}(?:expect\w*|want(?:ed)?|should be) (?:\w+ ){0,2}#"
_LABEL = re.compile(r"(?P<label>[^#,;]*)#(?=(?P<after>[^#;]{0,30}#?))|;")


@cache
def compiled(phrase: str) -> re.Pattern[str]:
    pattern = _expanded(phrase)
    pattern = re.sub(r"\{other\}", lambda at: f"(?P<other{at.start()}>#)", pattern)  # it may recur
    return re.compile(r"(?<!\S)" + re.sub(r"\{([a-z_]+)\}", r"(?P<\1>#)", pattern))


def _expanded(phrase: str) -> str:
    return re.sub(r"\b[A-Z]{2,}\b", lambda word: WORDS[word[0]], phrase).replace(" ", " ?")


@cache
def _vocabulary() -> re.Pattern[str]:
    """A term may be joined to the next, as in "maxabsdiff"."""
    terms = METRICS | {term: term for term in _TERMS.split()}
    named = "|".join(f"(?P<{term}>{_expanded(words)})" for term, words in terms.items())
    return re.compile(rf"(?:{named})(?:(?!\S)|(?={_expanded('(?:ABS|REL|ERROR|ULP|LIMIT|MAX)')}))")


@lru_cache(maxsize=1024)
def _terms_in(label: str) -> tuple[tuple[str, ...], str]:
    """In order, and the words after the last."""
    terms: list[str] = []
    end = 0
    for word in list(re.finditer(r"\S+", label))[-_MAX_LABEL:]:
        start = word.start()
        while start >= end and (found := _vocabulary().match(label, start)):
            terms += ("MAX", "ERROR") if found["LINF"] else (found.lastgroup or "",)
            start = end = found.end()
    return tuple(terms), label[end:].lstrip()


def roles_by_words(words: str, free: dict[int, str]) -> Iterator[tuple[int, str]]:
    """The place and the role of each free number that its label names."""
    earlier: tuple[str, ...] = ()
    sides: list[tuple[int, str | None]] = []
    for found in _LABEL.finditer(words):
        if found[0] == ";":
            earlier = ()
            continue
        place, label, after = found.end() - 1, found["label"], found["after"].lstrip()
        if place not in free or compiled(r"UNIT\b").match(after):
            continue
        is_whole = free[place].isdigit()
        terms, gap = _terms_in(label)
        role = None
        if terms and _names_the_number(gap, is_whole):
            if not label.replace(gap, "").split()[2:]:
                terms = _continued(terms, earlier)
            earlier = terms
            role = _role(terms, label, after, is_whole)
        if role == "diff" and not compiled(r"IS $|ABOUT|at\b").match(gap):
            role = None  # "error" starts all manner of messages
        if role:
            yield place, role
        elif (side := _side(label, is_whole)) or not is_whole:
            sides.append((place, side))
    yield from _paired(sides, words)


def _names_the_number(gap: str, is_whole: bool) -> bool:
    """A whole number after other words is an index, as in "max error in row 5"."""
    if compiled("IS $").match(gap):
        return True
    is_other = compiled(r"OTHER\b|(?:ACTUAL|EXPECTED) IS $").search(gap)
    is_about = compiled(r"ABOUT\b").match(gap) and not compiled(r"OTHER\b").search(gap)
    return not is_whole and len(gap.split()) <= _MAX_GAP and bool(is_about or not is_other)


def _continued(terms: tuple[str, ...], earlier: tuple[str, ...]) -> tuple[str, ...]:
    """In "abs error: mean 0.1, max 0.5", a label says only what differs from the one before."""
    changed = frozenset().union(*(kind for kind in _KINDS if kind & {*terms}))
    if not changed >= {*terms}:
        return terms
    return (*(each for each in earlier if each not in changed), *terms)


def _role(terms: tuple[str, ...], label: str, after: str, is_whole: bool) -> str | None:
    if compiled(r"PLACE (?:of|with) ").search(label):
        return "other"
    said = {*terms, "ULP"} if after.startswith("ulp") else {*terms}
    nouns = [each for each in terms if each in ("ERROR", "LIMIT") or each in METRICS]
    measure = next((each for each in reversed(nouns) if each in METRICS), None)
    is_compared = compiled("(?:OVER|UNDER|vs) (?:LIMIT )?#").match(after)
    if not (is_compared and {*nouns} - {"LIMIT"}):
        if "ALLOWED" in said or nouns[-1:] == ["LIMIT"]:
            tolerances = [role for term, role in (("ABS", "atol"), ("REL", "rtol")) if term in said]
            is_plain = len(tolerances) == 1 and not (measure or said & {"MEAN", "ULP"})
            return tolerances[0] if is_plain else "limit"
        if compiled(r"(?:OVER|UNDER) (?:\w+ )?$").search(label) or compiled(
            r"expected (?:MAX |MEAN |ABS |REL )*(?:ERROR|pcc|cos|sq?nr|psnr)[\w ]{0,12}$"
        ).search(label):
            return "limit"
    if measure:
        is_norm = measure == "rmse" and "REL" in said
        return "relative_norm" if is_norm else measure
    if is_whole and "COUNT" in said and said & {"ERROR", "WRONG"} and "MAX" not in said:
        return None if "ERROR" in said and "total" in label else "mismatched"
    if "ULP" in said:
        return "max_ulp" if "MAX" in said else "ulp"
    if "ERROR" not in said and not (said & {"MAX", "MEAN"} and said & {"ABS", "REL"}):
        return None
    if after.startswith("%"):
        return "percent_error"
    if "MEAN" in said:
        return "relative_error" if "REL" in said else "mean_error"
    if "MAX" in said:
        if "ERROR" not in said and compiled(r"(?:ACTUAL|EXPECTED|values?|inputs?)\b").search(label):
            return "other"  # the size of a result, and not of its error
        return "max_rel" if "REL" in said else "max_abs"
    return "relative_error" if "REL" in said else "diff"


def _side(label: str, is_whole: bool) -> str | None:
    if compiled(r"(?:OTHER|MAX|MEAN|min|std|sum)\b").search(label):
        return None
    gap = "" if is_whole else r"(?:\w+ ){0,3}?"
    for side in ("expected", "actual"):
        if compiled(rf"{side.upper()} {gap}IS $").search(label):
            return side
    return None


def _paired(sides: list[tuple[int, str | None]], words: str) -> Iterator[tuple[int, str]]:
    """Neighbours of opposite sides. Beside an expected value, the other may have no label."""
    last = -1
    labelled = [each for each in sides if each[1]]
    for (first, one), (second, other) in pairwise(labelled):
        between = words[first + 1 : second]
        if one != other and first != last and max(map(between.count, "#;")) < 2:
            yield from ((first, one or ""), (second, other or ""))
            last = second
    for (first, one), (second, _) in pairwise(sides):
        if not one and compiled(_BUT_EXPECTED).fullmatch(words, first + 2, second + 1):
            yield from ((first, "actual"), (second, "expected"))
