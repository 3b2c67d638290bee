"""What a message's numbers allow one to say. When in doubt, `undecided`."""

from ..._core.finding import Finding
from ..message import Form, Message
from . import gross, jacobians, leads, places, relations, sizes
from .measures import Measures

# The first that speaks decides. Patterns come before sizes, since size alone misleads.
_RULES = (
    sizes.nothing_differs,
    relations.non_finite,
    jacobians.against_differences,
    sizes.integers,
    relations.narrow_grid,
    relations.simple_relation,
    sizes.rounding,
    places.tile,
    places.zeros,
    sizes.lost_precision,
    gross.gross,
)


def infer(message: Message | None, dtype: str | None) -> Finding:
    """`dtype` is the test's, by its name or its traceback; the message may know better."""
    if message is None:
        return Finding("undecided", None, "log_name_only")
    if message.form is Form.JACOBIAN:
        return jacobians.judge(message, dtype)
    if message.form is not Form.VALUES:
        return _without_values(message)
    measures = Measures(message, dtype)
    found = next(filter(None, (rule(measures) for rule in _RULES)), None)
    return found or leads.undecided(measures)


def _without_values(message: Message) -> Finding:
    facts = {"headline": message.headline, **message.detail}
    match message.form:
        case Form.ATTRIBUTE:
            cause = "shape" if facts["attribute"] == "shape" else None
            return Finding("bug", cause, "log_attribute", facts, firm=True)
        case Form.EXCEPTION if facts.pop("missing"):
            return Finding("unsupported", None, "log_unsupported", facts, firm=True)
        case Form.EXCEPTION:
            return Finding("error", None, "log_exception", facts, firm=True)
        case Form.CRASH:
            return Finding("error", None, "log_crash", facts, firm=True)
        case Form.NOT_REENTRANT:
            facts["symptom"] = "backward is not reentrant"
            return Finding("undecided", None, "log_not_reentrant", facts)
        case Form.BOUND:
            return Finding("undecided", None, "log_bound", facts)
        case Form.UNREAD:
            facts["symptom"] = "failures that cannot be read"
            return Finding("undecided", None, "log_unread", facts)
    return Finding("undecided", None, "log_no_numbers", facts)
