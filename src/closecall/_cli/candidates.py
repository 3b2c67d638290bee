"""`closecall verify`: pair candidates with tasks, have a child check each, and keep a journal."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

from .._core.errors import InputError
from .._core.finding import Finding
from .._core.progress import Progress
from .._output.cases.folders import check_free, check_writable, name_for
from .._output.results.entry import Entry
from .._output.results.outcome import Outcome, parse_verdict
from .._verdict import render
from .._workflows.tasks.definitions import workloads_beside
from .._workflows.tasks.pairing import TaskFolder, candidates_in, check_task, is_definition
from .._workflows.workers.deaths import describe_death, facts_of_death, is_users
from .._workflows.workers.journal import Journal
from .._workflows.workers.processes import Reply, Request, Service
from .console import warn
from .judge import split_reference
from .terms import Terms
from .workers import workers_for

_WORKER = "closecall._cli.candidate_worker"
_OUTPUT_LENGTH = 2000  # characters of what a candidate printed before it died


class Candidate(NamedTuple):
    file: Path
    name: str | None  # of its function or class
    task: Path | None = None
    workloads: Path | None = None

    def __str__(self) -> str:
        return ":".join(filter(None, [self.file.as_posix(), self.name]))

    @property
    def key(self) -> str:
        """An edit of any of its files is a reason to check it again."""
        return f"{self} {[_digest(each) for each in (self.file, self.task, self.workloads)]}"


@dataclass
class Batch:
    terms: Terms
    task: str | None
    save: str | None
    _finished: Journal | None = None

    def run(
        self,
        outcome: Outcome,
        given: Sequence[str],
        scheduler: str | None,
        count: int | None,
        fresh: bool,
    ) -> None:
        terms = self.terms
        pool = workers_for(
            Service(_WORKER, json.dumps(asdict(terms)), terms.device), scheduler, count
        )
        if not (keys := {each: each.key for each in self._paired(outcome, given)}):
            return
        is_alone = len(given) == len(keys) == 1 and not _split(given[0])[0].is_dir()
        requests = {each: self._request(each, is_alone) for each in keys}
        files = list(map(_digest, terms.files))
        identity = replace(terms, timeout=None), self.save, files, _versions()
        journal = Journal("verify", identity, fresh, warn)
        due = [each for each, key in keys.items() if not self._is_settled(journal, key)]
        if done := len(keys) - len(due):
            warn(f"resuming after {done:,} of {len(keys):,} candidates; --fresh starts over")
        replies = {each: journal.replies.get(key) for each, key in keys.items() if each not in due}
        try:
            with Progress(f"verifying {due[0]}" if due else "") as progress, pool as workers:
                for position, reply in workers.ask_all([requests[each] for each in due]):
                    if reply.get("step", "start") == "start":  # no candidate's fault
                        raise InputError(reply.get("input_error") or _died("a worker", reply))
                    replies[due[position]] = reply
                    if "input_error" not in reply and "internal_error" not in reply:
                        journal.add(keys[due[position]], reply)
                    progress.show(f"{len(replies):,} of {len(keys):,} candidates")
            self._finished = journal
        finally:
            for each in keys:
                if found := replies.get(each):
                    self._report(outcome, each, found)
            outcome.problems[:] = dict.fromkeys(outcome.problems)

    def forget(self) -> None:
        """Once a whole run has been reported, there is nothing to resume."""
        if self._finished:
            self._finished.remove()

    def _is_settled(self, journal: Journal, key: str) -> bool:
        is_loading = journal.replies.get(key, {}).get("step") == "load"
        seconds = self.terms.load_seconds if is_loading else self.terms.call_seconds
        return journal.has_settled(key, seconds)

    def _paired(self, outcome: Outcome, given: Sequence[str]) -> Iterator[Candidate]:
        task = None if self.task is None else Path(self.task)
        folder = TaskFolder(task) if task and task.is_dir() else None
        tasks = folder.tasks if folder else {task} if task else set()
        if task and not folder:
            check_task(task)
        elif task and not tasks:
            raise InputError(f"{task} holds no KernelBench task, and no definition")
        has_definitions = any(map(is_definition, tasks))
        if self.terms.workloads and not has_definitions:
            raise InputError("--workloads goes with a --task that is a definition")
        others = {each.resolve() for each in (*tasks, *self.terms.files)}
        for text in given:
            files: list[Path] = []
            with outcome.using(text):
                path, name = _split(text)
                if not path.exists():
                    raise InputError(f"{path} does not exist")
                if task is None and name is None:
                    raise InputError(f"with --reference, name the kernel, as in {text}:NAME")
                found = candidates_in(path, has_definitions) if path.is_dir() else [path]
                files = [each for each in found if each == path or each.resolve() not in others]
                if not files:
                    raise InputError(f"{path} holds no candidates")
            for file in files:
                with outcome.using(file):
                    own = folder.task_of(file) if folder else task
                    yield Candidate(file, name, own, self._workloads(file, own))

    def _workloads(self, file: Path, task: Path | None) -> Path | None:
        if task and is_definition(task):
            return Path(self.terms.workloads) if self.terms.workloads else workloads_beside(task)
        if is_definition(file):
            raise InputError(f"{file} is JSON, so its --task must be a definition")
        return None

    def _request(self, candidate: Candidate, is_alone: bool) -> Request:
        save = None
        if self.save is not None and is_alone:
            save = check_free(self.save)
        elif self.save is not None:
            check_writable(Path(self.save), Path(self.save))
            # A case of an earlier run stays.
            save = first = Path(self.save, name_for(str(candidate)).replace("--", "-"))
            number = 1
            while save.exists():
                save = first.with_name(f"{first.name}-{(number := number + 1)}")
        fields = candidate._asdict() | {"save": save}
        return {key: value and str(value) for key, value in fields.items()}

    def _report(self, outcome: Outcome, candidate: Candidate, reply: Reply) -> None:
        source = candidate.task or self.terms.reference
        if "internal_error" in reply:
            outcome.add_problem(candidate, f"{candidate}: {reply['internal_error']}")
            outcome.crashed = True
        elif "input_error" in reply or reply["step"] == "task":
            outcome.add_problem(source, reply.get("input_error") or _died(str(source), reply))
        else:
            data = reply.get("verdict") or render(noted(_death(reply), reply)).to_dict()
            extras = {"task": str(source), "smaller": sizes_of(reply)}
            verdict, device = parse_verdict(data), self.terms.device.partition(":")[0]
            outcome.entries.append(Entry(str(candidate), verdict, device=device, extras=extras))
            if "save_error" in verdict.evidence:
                outcome.add_problem(self.save, verdict.evidence["save_error"])


def sizes_of(reply: Reply) -> list[dict[str, object]]:
    keys = "name", "task", "tried"
    return [dict(zip(keys, each, strict=True)) for each in reply.get("smaller", ())]


def noted(finding: Finding, reply: Reply) -> Finding:
    """With what the child last said of its example."""
    if finding.kind == "unsupported" or finding.message_id == "candidate_not_loaded":
        return finding
    if reply.get("workload") and not finding.passes:
        finding = finding.with_facts(workload=reply["workload"])
        if not reply.get("smaller"):
            finding = finding.with_note("in_workload", workload=reply["workload"])
    if sizes := sizes_of(reply):
        finding = finding.with_note("smaller_sizes", sizes=sizes)
    return finding


def _death(reply: Reply) -> Finding:
    facts = facts_of_death(reply, is_users) | {key: reply.get(key) for key in ("step", "trial")}
    facts["output"] = reply["death"]["log"][-_OUTPUT_LENGTH:]
    if reply["step"] == "judge":
        kind = "undecided" if reply["death"]["hung"] else "error"
        return Finding(kind, None if reply["death"]["hung"] else "crash", "search_stopped", facts)
    cause = "timeout" if reply["death"]["hung"] else "crash"
    return Finding("error", cause, f"candidate_{cause}", facts, firm=True)


def _died(who: str, reply: Reply) -> str:
    return f"{who} did not start: its process died ({describe_death(reply)})"


def _split(text: str) -> tuple[Path, str | None]:
    if not Path(text).exists():
        with suppress(InputError):
            return split_reference(text)
    return Path(text), None


def _digest(path: Path | None) -> str | None:
    if path is None:
        return None
    digest = hashlib.sha256()
    with suppress(OSError), path.open("rb") as file:  # the child says why it cannot be read
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _versions() -> list[str]:
    found = []
    for name in ("closecall", "torch", "triton"):
        with suppress(PackageNotFoundError):
            found.append(version(name))
    return found
