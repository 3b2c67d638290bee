"""From what a child said of a sample, perhaps as it died, to an entry of the report."""

import re
import shlex
import signal
import subprocess
import sys
from typing import Any

from ..._core.finding import Finding
from ..._output.results.entry import Entry
from ..._output.results.exports import STANDS_FOR
from ..._output.results.grouping import PRIMITIVES, SHARED_WITH_CPU
from ..._output.results.outcome import parse_verdict
from ..._output.results.root_causes import SUSPECTS
from ..._verdict import Verdict, render
from .plan import DEFAULT_PRECISION, SampleId, Target
from .processes import Reply

_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')
_STANDARD = re.compile(r"(/lib/python3|\\Lib\\)(?!.*-packages)")  # Python's own library


def why_left_out(reply: Reply) -> str | None:
    reason: str | None = reply.get("left_out")
    return reason


def entry_of(reply: Reply, sample: SampleId, op: str, target: Target) -> Entry:
    is_judged = "verdict" in reply
    verdict = parse_verdict(reply["verdict"]) if is_judged else _death(reply, target)
    extras: dict[str, Any] = {
        "variant": sample.op.removeprefix(op).removeprefix(".") or None,
        "sample": sample.sample,
        "backward": sample.backward,
        "backend": target.backend,
        "arguments": reply.get("arguments"),
        PRIMITIVES: reply.get("primitives", []),
    }
    if not verdict:
        cpu_died = not is_judged and reply["step"] == "reference"
        extras |= {
            SUSPECTS: reply.get("suspects"),
            SHARED_WITH_CPU: (cpu_died or reply.get("shared", False)) and not target.is_plain_cpu,
            "command": _command(sample, target),
            STANDS_FOR: _pytorch_test(sample, target),
        }
    device = target.device.partition(":")[0]
    return Entry(f"{target.name}/{sample}", verdict, sample.dtype, op, device, extras=extras)


def _death(reply: Reply, target: Target) -> Verdict:
    death = reply["death"]
    facts = {"seconds": reply["seconds"]} if death["hung"] else {"how": _how(death["status"])}
    # faulthandler lists the main thread last.
    frames = _FRAME.findall(death["log"].rpartition("(most recent call first)")[2])
    if frame := next((each for each in frames if not _STANDARD.search(each[0])), None):
        facts["frame"] = f"{frame[2]}, at {frame[0]}:{frame[1]}"
    if reply["step"] == "judge":
        finding = Finding("undecided", None, "judge_stopped", facts)
    else:
        cause = "timeout" if death["hung"] else "crash"
        finding = Finding("error", cause, f"kernel_{cause}", facts, firm=True)
    return render(finding.under(target.precision))


def _how(status: int) -> str:
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"exit status {status}"


def describe_death(reply: Reply) -> str:
    if "death" not in reply:
        return "it was stopped"
    death = reply["death"]
    if death["hung"]:
        return f"it took over {reply['seconds']:g} s"
    lines = [line for line in death["log"].splitlines() if line.strip()]
    fatal = [line for line in lines if line.startswith("Fatal Python error")]
    return ": ".join([_how(death["status"]), *(fatal or lines)[-1:]])


def _command(sample: SampleId, target: Target) -> str:
    words = ["closecall", "sweep"]
    words += ["--device", target.device] * (target.device != "cpu")
    words += ["--backend", target.backend] if target.backend else []
    words += ["--precision", target.precision] * (target.precision != DEFAULT_PRECISION)
    words += ["--only", str(sample)]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def _pytorch_test(sample: SampleId, target: Target) -> str:
    """The test in PyTorch's own suite that checks this op and dtype in the same way."""
    if target.backend == "inductor":
        place = "inductor/test_torchinductor_opinfo.py::TestInductorOpInfo{}::test_comprehensive"
    elif sample.backward:
        place = "test_ops_gradients.py::TestBwdGradients{}::test_fn_grad"
    else:
        place = "test_ops.py::TestCommon{}::test_compare_cpu"
    device = target.device.partition(":")[0]
    return (
        f"test/{place.format(device.upper())}_{sample.op.replace('.', '_')}_{device}_{sample.dtype}"
    )
