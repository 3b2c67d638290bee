"""What a message's numbers allow one to say. When in doubt, `undecided`."""

from ..._core.finding import Finding
from ..message import Message, MessageKind
from . import jacobians, leads, metrics, patterns, sizes
from .stats import MessageStats

# The first that speaks decides. Patterns come before sizes, since size alone misleads.
_RULES = (
    sizes.nothing_differs,
    patterns.non_finite,
    jacobians.against_differences,
    sizes.integers,
    patterns.narrow_grid,
    patterns.simple_relation,
    lambda stats: metrics.gross_metric(stats.message),
    sizes.rounding,
    patterns.tile,
    patterns.zeros,
    sizes.lost_precision,
    sizes.gross_error,
)


def infer(message: Message | None, dtype: str | None) -> Finding:
    """`dtype` is the test's, by its name or its traceback; the message may know better."""
    if message is None:
        return Finding("undecided", None, "log_name_only")
    if message.kind is MessageKind.JACOBIAN:
        return jacobians.from_gradcheck(message, dtype)
    if message.kind is MessageKind.BOUND:
        return metrics.from_metric(message, dtype)
    if message.kind is not MessageKind.VALUES:
        return _without_values(message)
    stats = MessageStats(message, dtype)
    found = next(filter(None, (rule(stats) for rule in _RULES)), None)
    if not found and "in_norm" in metrics.metric_facts(message):  # it says more than a maximum
        return metrics.from_metric(message, dtype)
    return found or leads.undecided(stats).with_facts(**metrics.metric_facts(message))


def _without_values(message: Message) -> Finding:
    facts = {"headline": message.headline, **message.detail}
    match message.kind:
        case MessageKind.ATTRIBUTE:
            cause = "shape" if facts["attribute"] == "shape" else None
            return Finding("bug", cause, "log_attribute", facts, firm=True)
        case MessageKind.EXCEPTION if facts.pop("missing"):
            return Finding("unsupported", None, "log_unsupported", facts, firm=True)
        case MessageKind.EXCEPTION:
            return Finding("error", None, "log_exception", facts, firm=True)
        case MessageKind.CRASH:
            return Finding("error", None, "log_crash", facts, firm=True)
        case MessageKind.NOT_REENTRANT:
            facts["symptom"] = "backward is not reentrant"
            return Finding("undecided", None, "log_not_reentrant", facts)
        case MessageKind.CUT_SHORT:
            return Finding("undecided", None, "log_cut_short", {"symptom": "runs with no end"})
        case MessageKind.NO_PASS:
            facts["symptom"] = "checks with no result"
            return Finding("undecided", None, "log_no_pass", facts)
        case MessageKind.UNREAD:
            facts["symptom"] = "failures that cannot be read"
            return Finding("undecided", None, "log_unread", facts)
    return Finding("undecided", None, "log_no_numbers", facts)
