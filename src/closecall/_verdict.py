"""Results as plain data."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from . import _messages

Ranges = tuple[tuple[int, int], ...]


@dataclass(frozen=True, kw_only=True)
class Where:
    """The place of a fault. Each field is None where it is unknown.

    `output` is the position or key among nested outputs, or a path such as "1.logits".
    `ranges` holds the first and last wrong index along each dimension.
    """

    output: int | str | None = None
    ranges: Ranges | None = None
    module: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """`rtol` and `atol` for `assert_close`, and the smallest relative fault they still fail."""

    rtol: float
    atol: float
    detects: float | None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The answer to "rounding or bug?". It is true only when `kind` is "rounding"."""

    kind: str
    cause: str | None = None
    confidence: str | None = None
    where: Where | None = None
    resolution: float | None = None
    tolerance: Tolerance | None = None
    precision: str | None = None
    summary: str = ""
    evidence: dict[str, Any] = field(default_factory=dict, repr=False)

    def __bool__(self) -> bool:
        return self.kind == "rounding"

    def __str__(self) -> str:
        return _messages.report(asdict(self))

    def to_dict(self) -> dict[str, Any]:
        """The attributes as strict JSON: non-finite numbers are "nan", "inf" and "-inf"."""
        return {key: plain(value) for key, value in asdict(self).items()}


def plain(value: Any) -> Any:
    """As strict JSON."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value


@dataclass(frozen=True)
class Finding:
    """What was concluded, before it is put into words. `topic` picks the wording."""

    kind: str
    cause: str | None
    message_id: str
    facts: dict[str, Any] = field(default_factory=dict)
    firm: bool = False
    where: Where = field(default_factory=Where)

    def verdict(
        self,
        precision: str,
        evidence: dict[str, Any] | None = None,
        resolution: float | None = None,
        tolerance: Tolerance | None = None,
    ) -> Verdict:
        evidence = {"finding": self.message_id, **(evidence or {}), **self.facts}
        confidence = "firm" if self.firm else "likely"
        return Verdict(
            kind=self.kind,
            cause=self.cause,
            confidence=None if self.kind == "undecided" else confidence,
            where=None if self.where == Where() else self.where,
            resolution=resolution,
            tolerance=tolerance,
            precision=precision,
            summary=_messages.summary(evidence, asdict(self.where)),
            evidence=evidence,
        )
