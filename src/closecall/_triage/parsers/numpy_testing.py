"""`numpy.testing`, old and new, through which JAX, TensorFlow and many others report."""

import re

from ..message import Form, Message, Stage
from ..numbers import NUMBER, Values, index_in, scalar, values_at
from . import jax_checks, tensorflow_checks

HINTS = ("oleran", "are not ", "not close", "not equal", "Mismatch", "mismatch", "difference")
STAGES = {
    Stage.TITLE: (
        r"Not equal to tolerance rtol=|Arrays are not (?:almost )?equal"
        r"|Items are not equal|X and Y are not equal to \d+ ULP"
    ),
    Stage.PLACES: r"not (?:close|equal) where =",
    Stage.COUNTS: (
        r"Mismatched elements: \d|\(mismatch \d|Mismatch: \d[\d.e-]{0,30}%|location mismatch:"
    ),
    Stage.ABSOLUTE: r"Max absolute difference(?::| among)",
    Stage.RELATIVE: r"Max relative difference(?::| among)",
}
_OPENING = "|".join(STAGES.values())
_TOLERANCES = rf"tolerance rtol=({NUMBER}),? atol=({NUMBER})"
_COUNTS = r"Mismatched elements: (\d{1,18}) / (\d{1,18})"
_PERCENT = rf"(?:\(mismatch|Mismatch:) ({NUMBER})%"
_ABSOLUTE = rf"Max absolute difference(?: among violations)?: ({NUMBER})"
_RELATIVE = rf"Max relative difference(?: among violations)?: ({NUMBER})"
_ULP = rf"ULP \(max (?:difference )?is ({NUMBER})"
_PAIR = r"\]: (\S+) \(ACTUAL\), (\S+) \(DESIRED\)"
_SIDES = re.compile(r"(?<!\S)(?:x|ACTUAL): "), re.compile(r"(?<!\S)(?:y|DESIRED): ")
_ATTRIBUTE = r"\((shape|dtype)s (\([\d, L]*\)|\w+),? (\([\d, L]*\)|\w+) mismatch\)"
_DECIMALS = r"almost equal to (\d{1,2}) decimals"
_SHAPE = r"shape ?= ?(\([\d, ]*\))"


def read(text: str) -> Message | None:
    if not re.search(_OPENING, text):
        return None
    message = Message(Form.VALUES, non_finite="location mismatch" in text)
    if found := re.search(_TOLERANCES, text):
        message.note(rtol=found[1], atol=found[2])
    if found := re.search(_ATTRIBUTE, text):
        message.form = Form.ATTRIBUTE
        message.detail = {"attribute": found[1], "actual": found[2], "expected": found[3]}
    _read_figures(message, text)
    _read_arrays(message, text)
    jax_checks.add_to(message, text)
    tensorflow_checks.add_to(message, text)
    return message


def _read_figures(message: Message, text: str) -> None:
    if found := re.search(_COUNTS, text):
        message.note(mismatched=found[1], total=found[2])
    if found := re.search(_PERCENT, text):
        message.failing_share = float(found[1]) / 100
    if found := re.search(_ABSOLUTE, text):
        message.note(max_abs=found[1])
        message.default_dtype = "int64" if found[1].isdigit() else None
    if found := re.search(_RELATIVE, text):
        message.note(max_rel=found[1])
    if found := re.search(_ULP, text):
        message.ulp = float(found[1])
    pairs = ((scalar(actual), scalar(expected)) for actual, expected in re.findall(_PAIR, text))
    message.pairs = tuple((a.elements[0], b.elements[0]) for a, b in pairs if a and b)


def _read_arrays(message: Message, text: str) -> None:
    message.actual, message.expected = (_side(label, text) for label in _SIDES)
    sides = [each for each in (message.actual, message.expected) if each]
    message.dtype = next((each.dtype for each in sides if each.dtype), None)
    is_default = len(sides) == 2 and all(each.closed for each in sides) and "array(" in text
    if is_default and not message.dtype and not message.default_dtype:
        has_point = re.search(r"array\([^)]*(?:\d\.|nan|inf)", text)
        message.default_dtype = "float64" if has_point else "int64"
    if found := re.search(_SHAPE, text):
        message.shape = index_in(found[1])


def _side(label: re.Pattern[str], text: str) -> Values | None:
    found = label.search(text)
    if not found:
        return None
    rest = text[found.end() :]
    # assert_almost_equal and assert_equal print a scalar bare, and in full.
    if re.match(NUMBER, rest):
        return scalar(rest.partition(" ")[0])
    asked = re.search(_DECIMALS, text)  # assert_almost_equal prints as many as it checked
    return values_at(rest, decimals=int(asked[1]) if asked else 6)  # NumPy's default
