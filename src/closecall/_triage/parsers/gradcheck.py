"""`torch.autograd.gradcheck` and `gradgradcheck`, in slow and fast mode."""

import re

from ..message import Form, Message, Stage
from ..numbers import NUMBER, Values, values_at

_MISMATCH = r"Jacobian (?:computed with forward mode )?mismatch for output"
HINTS = ("Jacobian", "reentrant", "compare")
STAGES = {
    Stage.TITLE: (
        rf"{_MISMATCH}|Backward is not reentrant|Gradients failed to compare equal for grad output"
    )
}
_JACOBIANS = rf"{_MISMATCH}|Gradients failed to compare equal"
_PLACE = r"for output (\d{1,9}) with respect to input (\d{1,9})"
_LARGEST = rf"max per-element difference \(slow mode\) is: ({NUMBER})"
_STEP = 1e-6  # gradcheck's default eps, which it does not print


def read(text: str) -> Message | None:
    if "ackward is not reentrant" in text:
        return Message(Form.NOT_REENTRANT)
    if not re.search(_JACOBIANS, text):
        return None
    message = Message(Form.JACOBIAN, step=_STEP)
    if place := re.search(_PLACE, text):
        message.detail = {"output": int(place[1]), "input": int(place[2])}
    if largest := re.search(_LARGEST, text):
        message.note(max_abs=largest[1].rstrip("."))
    # Fast mode prints one projection of each Jacobian, then both in full with capital letters.
    projected = _after("numerical:", text), _after("analytical:", text)
    full = _after("Numerical:", text), _after("Analytical:", text)
    message.expected, message.actual = full if all(full) else projected
    if not all(full) and (full[0] or "fast mode" in text):
        message.detail["mode"] = "fast"
    shown = [each for each in (*full, *projected) if each]
    message.dtype = next((each.dtype for each in shown if each.dtype), None)
    if any(each.closed for each in shown):
        message.default_dtype = "float32"
    return message


def _after(label: str, text: str) -> Values | None:
    start = text.find(label)
    return None if start < 0 else values_at(text, start + len(label))
