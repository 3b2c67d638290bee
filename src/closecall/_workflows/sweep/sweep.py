"""List the samples, have each one judged, and keep a journal from which to resume."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..._core.errors import InputError
from ..._messages import sweep
from ..._output.results.outcome import Outcome
from ..workers.deaths import describe_death
from ..workers.journal import Journal
from ..workers.processes import Reply, Workers
from .entries import entry_of, why_left_out
from .plan import SampleId, SweepPlan, choose_ops


@dataclass(frozen=True)
class Sweep:
    plan: SweepPlan
    workers: Workers
    show: Callable[[str], None]  # a line of progress
    warn: Callable[[str], None]

    def run(self, outcome: Outcome, fresh: bool) -> Journal:
        """Fill the outcome. The journal is the caller's to remove, once that has been reported."""
        self.show("starting the workers")
        environment = self._environment()
        samples = self._samples(environment, outcome)
        terms = replace(self.plan, target=replace(self.plan.target, timeout=0))
        journal = Journal("sweep", (terms, environment["build"]), fresh, self.warn)
        self._judge(samples, journal)
        outcome.left_out = []
        for sample, op in samples.items():
            reply = journal.replies[str(sample)]
            if reason := why_left_out(reply):
                test = f"{self.plan.target.name}/{sample}"
                outcome.left_out.append({"test": test, "reason": reason})
            else:
                outcome.entries.append(entry_of(reply, sample, op, self.plan.target))
        outcome.left_out.sort(key=lambda each: each["test"])
        if any(each["reason"] == sweep.NO_BACKWARD for each in outcome.left_out):
            outcome.add_problem("--gradients", sweep.no_backward(self.plan.target.name))
        return journal

    def _environment(self) -> Reply:
        """The ops that PyTorch has and the build under test, which every worker must share."""
        replies = self.workers.ask_each({"ask": "environment"})
        first, *others = map(_answer, replies.values())
        if any(other["torch"] != first["torch"] for other in others):
            found = ", ".join(f"{each['torch']} on {worker}" for worker, each in replies.items())
            raise InputError(f"the workers must all have one PyTorch, and have {found}")
        return first | {"build": sorted({each["build"] for each in (first, *others)})}

    def _samples(self, environment: Reply, outcome: Outcome) -> dict[SampleId, str]:
        """In OpInfo's order, each with the plain name of its op."""
        plan, names = self.plan, environment["names"]
        if plan.only and plan.only.op not in names:
            choose_ops([plan.only.op], names)  # raises, unless the name is only not in full
            raise InputError(f"--only needs the op's full name, as a sweep prints it: {plan.only}")
        ops = [plan.only.op] if plan.only else choose_ops(plan.ops, names)
        asked = {"dtypes": plan.dtypes, "gradients": plan.gradients, "count": plan.samples}
        requests = [{"ask": "samples", "op": op, **asked} for op in ops]
        listed: dict[int, list[Any]] = {}
        for position, reply in self.workers.ask_all(requests):
            self.show(f"listing samples: {len(listed):,} of {len(ops):,} ops")
            with outcome.using(ops[position]):
                listed[position] = _answer(reply, f"the samples of {ops[position]}: ")["samples"]
        found = [SampleId(*each) for position in sorted(listed) for each in listed[position]]
        found = [each for each in found if plan.only in (None, each)]
        if not found:
            raise InputError(sweep.no_samples(plan.only and str(plan.only), plan.dtypes))
        bare = sorted({names[op] for op in ops} - {names[each.op] for each in found})
        if plan.ops and bare:
            self.warn(f"OpInfo has no samples in {' or '.join(plan.dtypes)} for {', '.join(bare)}")
        if plan.gradients and not any(each.backward for each in found):
            self.warn("--gradients checks nothing here: these ops have no backward in these dtypes")
        return {each: names[each.op] for each in found if plan.shard.holds(each)}

    def _judge(self, samples: dict[SampleId, str], journal: Journal) -> None:
        timeout = self.plan.target.timeout
        due = [each for each in samples if not journal.has_settled(str(each), timeout)]
        if done := len(samples) - len(due):
            self.warn(f"resuming after {done:,} of {len(samples):,} samples; --fresh starts over")
        start, failed = time.monotonic(), 0
        requests = [{"ask": "check", "sample": each} for each in due]
        for count, (position, reply) in enumerate(self.workers.ask_all(requests), 1):
            if reply.get("step", "start") == "start":
                _answer(reply)  # no sample's fault: a worker that joined late, or was cut off
            journal.add(str(due[position]), reply)
            failed += reply.get("verdict", {}).get("kind") != "rounding" and not why_left_out(reply)
            left = (time.monotonic() - start) / count * (len(due) - count)
            self.show(sweep.progress(done + count, len(samples), failed, left, due[position].op))


def _answer(reply: Reply, subject: str = "") -> Reply:
    if "input_error" in reply:
        raise InputError(subject + reply["input_error"])
    if not reply.get("done"):
        raise InputError(f"{subject}a worker's process died ({describe_death(reply)})")
    return reply
