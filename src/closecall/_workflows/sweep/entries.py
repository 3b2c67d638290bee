"""From what a child said of a sample, perhaps as it died, to an entry of the report."""

import shlex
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
from ..workers.deaths import facts_of_death
from ..workers.processes import Reply
from .plan import DEFAULT_PRECISION, SampleId, Target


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
    facts = facts_of_death(reply)
    if reply["step"] == "judge":
        finding = Finding("undecided", None, "judge_stopped", facts)
    else:
        cause = "timeout" if reply["death"]["hung"] else "crash"
        finding = Finding("error", cause, f"kernel_{cause}", facts, firm=True)
    return render(finding.under(target.precision))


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
