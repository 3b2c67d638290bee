"""What locate says about a model that went through a compiler."""

from collections.abc import Iterator

from .registry import Facts, Wording, count, message, share

_MAX_LISTED = 6


@message
def graph_within_rounding(facts: Facts) -> Wording:
    graph = facts["graph"]
    summary = f"Through {graph['backend']}, no op errs beyond rounding, alone or with the others."
    if facts["whole_kind"] == "ill-posed":
        return Wording(summary, "Do not test the final output: rounding alone changes it entirely.")
    if facts["whole_kind"] != "rounding":
        return Wording(summary)
    return Wording(summary, "Keep the compiled model. If a test fails, use the tolerance above.")


def part_rows(evidence: Facts) -> Iterator[tuple[str, str | None]]:
    if ops := evidence.get("ops"):
        how = "it fails only inside the whole graph" if evidence["graph"]["needs_context"] else ""
        listed = f"{count(len(ops), 'op')}: {_listing([each['op'] for each in ops])}"
        yield "cut to", "; ".join(filter(None, (listed, how)))


def graph_rows(evidence: Facts) -> Iterator[tuple[str, str | None]]:
    graph = evidence["graph"]
    passes = "forward and backward" if graph["backward"] else "forward only"
    checked = f"{count(graph['judged'], 'op')} through {graph['backend']}, {passes}"
    yield "checked", checked + _whole(graph["whole"]) if evidence["culprits"] else checked
    if graph["unchecked"]:
        yield "note", f"Random, or not compiled alone: {_listing(graph['unchecked'])}."
    if graph["ill_posed"]:
        yield "note", f"At this input, {count(graph['ill_posed'], 'op')} cannot be judged alone."
    if graph["cut_short"]:
        yield "note", "There may be more culprits; run it again once these are fixed."
    if graph.get("is_uncut"):
        yield "note", "No part fails alone: look at what the back end does to the whole model."


def _whole(whole: Facts) -> str:
    if not whole["fails"]:
        return "; the model's own output does not show it"
    error = whole["relative_error"]
    return f"; the model's output is off by {share(error)}" if error else ""


def _listing(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED]) + (", ..." if len(names) > _MAX_LISTED else "")
