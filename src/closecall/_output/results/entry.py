"""One test's verdict, with what is known of the test."""

from dataclasses import dataclass, field
from typing import Any

from ..._verdict import Verdict, plain

FIGURES = ("mismatched", "total", "max_abs", "max_rel", "atol", "rtol")


@dataclass(frozen=True)
class Entry:
    test: str
    verdict: Verdict
    dtype: str | None = None
    op: str | None = None
    device: str | None = None
    # Any of FIGURES as the test printed them. Its atol and rtol are those that it used; the
    # derived ones are the verdict's.
    figures: dict[str, float] | None = None
    group: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)  # further JSON fields
    failed: bool = False  # the test itself failed, so this is a failure even if it is rounding

    @property
    def is_failure(self) -> bool:
        return self.failed or not self.verdict

    def to_dict(self) -> dict[str, Any]:
        verdict = self.verdict.to_dict()
        figures = verdict["evidence"] if self.figures is None else plain(self.figures)
        return {
            "test": self.test,
            **verdict,
            "group": self.group,
            "op": self.op or (verdict["where"] or {}).get("op"),
            "dtype": self.dtype,
            "device": self.device,
            **{name: figures.get(name) for name in FIGURES},
            **plain(self.extras),
        }
