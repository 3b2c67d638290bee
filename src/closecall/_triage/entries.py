"""Sightings as entries, each with its verdict."""

import shlex
import zlib
from dataclasses import replace
from typing import Any

from .._core.finding import severity
from .._messages.triage import JUDGE_SAVED
from .._output.results.entry import Entry, TestId
from .._verdict import Verdict, render
from .infer import infer
from .message import Form
from .sightings import Sighting
from .traits import dtype_of, op_of

_CONTRACT = "default"  # a log does not say what its hardware may do


def entries_of(sightings: list[Sighting]) -> list[Entry]:
    """A test that a runner reports several times, as it does subtests, keeps its worst verdict."""
    kept: dict[object, Entry] = {}
    for sighting in sightings:
        entry = _entry(sighting)
        key = (sighting.log, entry.test) if sighting.in_whole_run else sighting
        if key not in kept or severity(entry.verdict.kind) < severity(kept[key].verdict.kind):
            kept[key] = entry
    return list(kept.values())


def _identity(sighting: Sighting) -> TestId | None:
    return sighting.test or sighting.context.likeliest_test


def _name(sighting: Sighting) -> str:
    """A nameless failure is named after its message, so that a baseline knows it again."""
    if test := _identity(sighting):
        return str(test)
    message = sighting.message
    text = message and (message.headline, message.figures, message.expected, message.detail)
    return f"unnamed failure {zlib.crc32(ascii(text).encode()):08x}"


def _entry(sighting: Sighting) -> Entry:
    test, message, context = _identity(sighting), sighting.message, sighting.context
    dtype = dtype_of(test) or context.dtype
    finding = infer(message, dtype)
    figures = message.figures if message else {}
    facts, resolution = _evidence(sighting) | finding.facts, finding.facts.get("resolution")
    verdict = render(replace(finding, facts=facts, contract=_CONTRACT, resolution=resolution))
    return Entry(
        _name(sighting),
        _judged(sighting, verdict),
        dtype=_printed_dtype(sighting, dtype),
        op=op_of(test),
        device=(test and test.device) or context.device,
        figures={
            name: each if type(each) is int else float(each) for name, each in figures.items()
        },
        failed=True,
    )


def _printed_dtype(sighting: Sighting, named: str | None) -> str | None:
    message = sighting.message
    if message is None:
        return named
    if message.form is Form.JACOBIAN:  # a complex input has a real Jacobian if the result is real
        is_complex = named and named.startswith("complex")
        return named if is_complex else message.dtype or message.default_dtype or named
    return message.dtype or named


def _evidence(sighting: Sighting) -> dict[str, Any]:
    evidence: dict[str, Any] = {
        "log": f"{sighting.log}:{sighting.line}" if sighting.line else sighting.log,
        "command": _command(sighting),
    }
    figures = sighting.message.figures if sighting.message else {}
    if "mismatched" in figures and "total" in figures:
        evidence |= {"mismatched": figures["mismatched"], "total": figures["total"]}
    if sighting.case:
        evidence["case"] = sighting.case
    if sighting.leader and sighting.message is None:
        evidence["follows"] = _name(sighting.leader.final)
    return evidence


def _command(sighting: Sighting) -> str:
    """What would decide it: the plugin for a PyTorch test, and saved arrays for any other."""
    test, message = _identity(sighting), sighting.message
    if message and message.form is Form.VALUES and not message.from_torch:
        return JUDGE_SAVED
    chosen = []
    if test and test.file:
        chosen = [str(test)]
    elif test and test.name.lower().startswith("test"):
        chosen = ["-k", test.name.partition("[")[0]]
    return f"{sighting.context.environment} pytest --closecall {shlex.join(chosen)}".strip()


def _judged(sighting: Sighting, inferred: Verdict) -> Verdict:
    """closecall's own verdict in the log had the program to go by, so it is the better one."""
    context = sighting.context
    if context.judged is None or context.judged[0] == "undecided":
        return inferred
    kind, cause, confidence = context.judged
    kept = {key: value for key, value in inferred.evidence.items() if key in ("log", "case")}
    # Nothing proves that the text belongs to this failure, so a pass stays likely.
    confidence = "likely" if kind == "rounding" else confidence or "likely"
    summary = context.judged_summary
    return Verdict(kind=kind, cause=cause, confidence=confidence, summary=summary, evidence=kept)
