"""Changes to a verdict that is already in words."""

from dataclasses import replace
from typing import Any

from ..._verdict import Finding, Verdict


def with_note(verdict: Verdict, message_id: str, is_doubt: bool = False, **facts: Any) -> Verdict:
    """The note comes first, since a report has room for only a few."""
    notes = [{"finding": message_id, **facts}, *verdict.evidence.get("notes", [])]
    confidence = "likely" if is_doubt and verdict.confidence else verdict.confidence
    return replace(verdict, confidence=confidence, evidence=verdict.evidence | {"notes": notes})


def overruled(verdict: Verdict, finding: Finding) -> Verdict:
    """Another conclusion from the same evidence."""
    evidence = {key: item for key, item in verdict.evidence.items() if key != "finding"}
    return finding.verdict(verdict.precision or "", evidence, verdict.resolution)


def both_not_finite(verdict: Verdict) -> Verdict:
    return overruled(verdict, Finding("ill-posed", "non-finite", "no_tolerance_helps", firm=True))
