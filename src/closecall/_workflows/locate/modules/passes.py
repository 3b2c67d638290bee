"""The forward or the backward pass of both models, with a check of each tensor at an edge."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...._core.errors import CannotFollow
from ...._core.progress import Progress
from ...._program.capture.recorder import Recorder
from ...._program.ir import Program, Value
from ...._program.queries import values_of
from ...._verdict import Finding
from ..disk_store import Stored, same_bits
from .backward import Differentiator
from .calls import ROOT, Point, Visit
from .checks import Check, Judge
from .following import Arrival, Follower, computes
from .models import Raised, Subject
from .pairing import Pairing

Listener = Callable[[Arrival], None]


@dataclass(frozen=True)
class Models:
    actual: Subject
    reference: Subject
    pairing: Pairing
    judge: Judge
    progress: Progress

    def look_alike(self, name: str) -> bool:
        """Whether a module has the same class, settings and hooks in both."""
        first, second = (side.names.modules.get(name) for side in (self.actual, self.reference))
        return first is not None and second is not None and _looks(first) == _looks(second)


def _looks(module: torch.nn.Module) -> object:
    settings = {k: v for k, v in vars(module).items() if isinstance(v, int | float | str)}
    hooks = len(module._forward_pre_hooks), len(module._forward_hooks)
    return type(module), settings, hooks, "forward" in vars(module)


@dataclass
class Pass:
    """`edges` are the calls at which the models are cut, and `wanted` those that are checked."""

    models: Models
    edges: Collection[Visit]
    wanted: Collection[Visit]
    checks: list[Check] = field(default_factory=list)
    obstacle: Exception | None = None  # what ended it early
    title = "forward"

    def follow(
        self, subject: Subject, listen: Listener, recorder: Recorder, wanted: Collection[Visit]
    ) -> None:
        Follower(subject, self.models.pairing, self.edges, listen, recorder).run()

    def _check(self, arrival: Arrival, recorder: Recorder) -> Check:
        assert arrival.value is not None and arrival.traced is not None
        owner = self.models.pairing.owner(arrival.point)
        self.show(owner)
        own, traced = arrival.tensor, arrival.traced
        verdict, can_jump = self.models.judge.verdict(arrival.value, own, traced, recorder)
        return Check(arrival.point, owner, verdict, same_bits(own, traced), can_jump)

    def show(self, visit: Visit, doing: str | None = None) -> None:
        done = len({check.owner for check in self.checks})
        text = doing or f"{self.title} {done}/{len(self.wanted)}"
        self.models.progress.show(f"{text}: {visit.module or 'the model itself'}")


class Forward(Pass):
    def run(self) -> None:
        self._recorder = Recorder()
        # What a module did that is no fault unless a later tensor is wrong because of it.
        self._suspects: WeakKeyDictionary[Value, tuple[Visit, Finding]] = WeakKeyDictionary()
        self._overwritten: dict[Point, Tensor] = {}
        try:
            self.follow(self.models.reference, self._hear, self._recorder, self.wanted)
        except (Raised, CannotFollow) as error:
            self.obstacle = error
        del self._recorder

    def _hear(self, arrival: Arrival) -> None:
        assert arrival.value is not None
        self._note_suspects(arrival)
        if arrival.traced is None or self.models.pairing.owner(arrival.point) not in self.wanted:
            return
        if arrival.point[:2] == (ROOT, "input") or not arrival.traced.numel() + arrival.value.size:
            return
        program = Program([arrival.value])
        if not computes(program) and same_bits(arrival.tensor, arrival.traced):
            return
        check = self._check(arrival, self._recorder)
        self.checks.append(self._with_suspect(check, program) if check.is_fault else check)

    def _note_suspects(self, arrival: Arrival) -> None:
        point, pairing = arrival.point, self.models.pairing
        if point in pairing.actual.overwritten and point not in pairing.reference.overwritten:
            self._overwritten[point] = arrival.tensor
        if point.role != "output" or point.visit == ROOT or arrival.value is None:
            return
        for written in [each for each in self._overwritten if each.visit == point.visit]:
            value = self._recorder.memory.read(self._overwritten.pop(written))
            finding = Finding("bug", "overwrite", "overwrites_input", firm=True)
            self._suspects[value] = point.visit, finding
        shape = pairing.actual.kinds.get(point, (arrival.value.shape,))[0]
        if torch.Size(shape).numel() != arrival.value.size:
            facts = {"actual_shape": list(shape), "expected_shape": list(arrival.value.shape)}
            finding = Finding("bug", "shape", "wrong_shape", facts, firm=True)
            self._suspects.setdefault(arrival.value, (point.visit, finding))

    def _with_suspect(self, check: Check, program: Program) -> Check:
        used = values_of(program)
        for value, (visit, finding) in self._suspects.items():
            if value in used:
                verdict = finding.verdict(self.models.judge.contract)
                return replace(check, owner=visit, verdict=verdict, is_placed=True)
        return check


@dataclass
class Backward(Pass):
    skipped: dict[Visit, str] = field(default_factory=dict)  # calls with no backward, and why
    compared: int = 0
    title = "backward"

    def run(self) -> None:
        self._stored: dict[Point, Stored] = {}
        self._due: set[Point] = set()  # gradients of `actual` that the reference has yet to give
        models, self._recorder = self.models, Recorder()
        self._weights = models.actual.weights, models.reference.weights
        try:
            self._differentiate(models.actual, self._keep, None, self.wanted)
            wanted = set(self.wanted) - set(self.skipped)
            self._differentiate(models.reference, self._hear, self._recorder, wanted)
        except (Raised, CannotFollow) as error:
            self.obstacle = error
        else:
            self._check_surplus()
        self.checks = [check for check in self.checks if check.owner not in self.skipped]
        del self._recorder

    def follow(
        self, subject: Subject, listen: Listener, recorder: Recorder, wanted: Collection[Visit]
    ) -> None:
        self._differentiate(subject, lambda each: listen(self._traced(each)), recorder, wanted)

    def _differentiate(
        self,
        subject: Subject,
        listen: Listener,
        recorder: Recorder | None,
        wanted: Collection[Visit],
    ) -> None:
        run = Differentiator(subject, self.models.pairing, self.edges, listen, recorder)
        run.run(wanted)
        self.skipped = run.skipped | self.skipped

    def _keep(self, arrival: Arrival) -> None:
        self.show(arrival.point.visit, "backward")
        self._stored[arrival.point] = self.models.pairing.spool.put(arrival.tensor, False)
        self._due.add(arrival.point)

    def _traced(self, arrival: Arrival) -> Arrival:
        """A gradient that autograd never works out is zero."""
        if stored := self._stored.get(arrival.point):
            return replace(arrival, traced=self.models.pairing.spool.get(stored))
        return replace(arrival, traced=torch.zeros_like(arrival.tensor, device="cpu"))

    def _hear(self, arrival: Arrival) -> None:
        point, arrival = arrival.point, self._traced(arrival)
        assert arrival.traced is not None
        self._due.discard(point)
        if is_weight(point) and not self._is_common(str(point.path[0])):
            return
        self.compared += 1
        # The replay follows the reference's own backward, so here it could only test PyTorch's
        # CPU kernels, at several times the cost of everything else.
        if arrival.tensor.device.type == "cpu" and same_bits(arrival.tensor, arrival.traced):
            return
        check = self._check(arrival, self._recorder)
        if check.is_fault and point not in self._stored:
            finding = Finding("bug", "zero-gradient", "no_gradient", firm=True)
            check = replace(check, verdict=finding.verdict(self.models.judge.contract))
        self.checks.append(check)

    def _is_common(self, name: str) -> bool:
        theirs, own = (weights.get(name) for weights in self._weights)
        if theirs is None or own is None or not theirs.requires_grad:
            return False
        return same_bits(theirs.detach().to(own.dtype), own)

    def _check_surplus(self) -> None:
        for point in (each for each in self._stored if each in self._due and not is_weight(each)):
            if self.models.pairing.spool.get(self._stored[point]).any():
                finding = Finding("bug", None, "surplus_gradient")
                verdict = finding.verdict(self.models.judge.contract)
                self.checks.append(Check(point, point.visit, verdict, is_placed=True))


def is_weight(point: Point) -> bool:
    return point.role == "gradient" and len(point.path) == 1
