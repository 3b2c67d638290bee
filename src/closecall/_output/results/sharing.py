"""A failure that the CPU shares is not the back end's."""

from dataclasses import replace

from .entry import Entry
from .grouping import SHARED_WITH_CPU
from .identity import Identity


def mark_shared_with_cpu(entries: list[Entry]) -> list[Entry]:
    """Mark each failure whose twin on the CPU fails in the same way."""
    on_cpu = {_trait(entry) for entry in entries if entry.is_failure and entry.device == "cpu"}

    def marked(entry: Entry) -> Entry:
        if entry.extras.get(SHARED_WITH_CPU) or not entry.is_failure:
            return entry
        is_shared = entry.device not in (None, "cpu") and bool(on_cpu) and _trait(entry) in on_cpu
        return replace(entry, extras=entry.extras | {SHARED_WITH_CPU: is_shared})

    return [marked(entry) for entry in entries]


def _trait(entry: Entry) -> tuple[object, ...]:
    verdict = entry.verdict
    symptom = str(verdict.evidence.get("symptom"))
    return Identity.parse(entry.test).on_any_device, verdict.kind, verdict.cause, symptom
