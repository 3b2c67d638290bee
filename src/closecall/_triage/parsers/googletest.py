"""googletest's EXPECT_NEAR, with which most runtimes test their kernels in C++."""

import re

from ..message import Form, Message, Stage
from ..numbers import NUMBER, scalar

HINTS = ("difference",)
STAGES = {Stage.TITLE: r"The difference between .{1,300}? is \S{1,30} which exceeds"}
_NEAR = rf"The difference between .{{1,300}}? is ({NUMBER}), which exceeds"
_OPERANDS = re.compile(rf" evaluates to ({NUMBER})")


def read(text: str) -> Message | None:
    found = re.search(_NEAR, text)
    if not found:
        return None
    # It shows one element of many, in an order that each project picks, so its size is all.
    message = Message(Form.VALUES, detail={"shown": "first"})
    message.note(max_abs=found[1])
    operands = _OPERANDS.findall(text, found.end())
    if len(operands) > 2:
        message.actual, message.expected = scalar(operands[0]), scalar(operands[1])
        message.note(atol=operands[2])
    return message
