"""What `compare` can say, with no program to go by."""

from .registry import TOPICS, Facts, Words, number, topic


def _judge(facts: Facts) -> str:
    if facts.get("saved"):
        return "run closecall judge ACTUAL --reference file.py:name --inputs FILE"
    return "call closecall.judge(actual, reference, args)"


@topic
def within_ulp(facts: Facts) -> Words:
    limit = f"the limit was {facts['limit_ulp']} ulp of {facts['unit']}"
    if facts["total"] == 0:
        return Words(f"Both arrays are empty; {limit}.")
    if "close_ulp" in facts:
        unit = "" if facts["stored"] == facts["unit"] else f" of {facts['stored']}"
        found = f"No element is more than {facts['close_ulp']} ulp{unit} off"
    else:
        of = " of a typical element" if facts["cancelling"] else ""
        found = f"The errors show no pattern and reach {number(facts['largest_ulp'])} ulp{of}"
    return Words(f"{found}; {limit}.", f"For a firm answer and a tolerance, {_judge(facts)}.")


@topic
def equal_integers(facts: Facts) -> Words:
    return Words("The arrays are equal; for integers and booleans the limit is 0 ulp.")


@topic
def unpaired_arrays(facts: Facts) -> Words:
    lacks = facts["missing"] and f"lacks {facts['missing']}"
    adds = facts["extra"] and f"holds {facts['extra']}, which the expected one lacks"
    return Words(
        f"The file {', and '.join(filter(None, [lacks, adds]))}.",
        "Save the same arrays from both sides, under the same names.",
    )


@topic
def nothing_finite(facts: Facts) -> Words:
    return Words(
        "Both arrays hold only NaN or infinity, so their agreement shows nothing.",
        "Test with inputs that give finite results.",
    )


@topic
def unexplained_difference(facts: Facts) -> Words:
    limit = f"{facts['limit_ulp']} ulp of {facts['unit']}"
    advice = f"For the rounding that this program and input allow, {_judge(facts)}."
    if facts["relative_error"] is None:
        found = f"The values reach {number(facts['max_abs'])} where zeros were expected"
    elif facts["largest_ulp"] > facts["limit_ulp"]:
        found = f"The errors reach {number(facts['largest_ulp'])} ulp, over the limit of {limit}"
    elif facts["mean_ulp"] > facts["mean_limit_ulp"]:
        found = (
            f"No error is over {limit}, but they average {number(facts['mean_ulp'])} ulp,"
            f" over the limit of {facts['mean_limit_ulp']}"
        )
    elif facts["doubt"] == "outlier":
        found = f"No error is over {limit}, but the largest is far above the average"
    elif facts["doubt"] == "pattern":
        found = f"No error is over {limit}, but they have a pattern"
    else:
        found = f"Small elements are off by more than {limit}, which cancellation might explain"
    return Words(f"{found}; two arrays cannot show whether that is rounding.", advice)


@topic
def pattern_lead(facts: Facts) -> Words:
    return TOPICS[facts["lead"]["finding"]](facts["lead"])


@topic
def size_lead(facts: Facts) -> Words:
    text = f"The error is as large as rounding to {' or '.join(facts['formats'])} would give"
    if facts["in_convolutions"]:
        return Words(f"{text}; the contract allows {facts['in_convolutions']} in convolutions.")
    if "tf32" in facts["formats"]:
        return Words(f'{text}; try torch.backends.fp32_precision = "ieee".')
    return Words(f"{text}.")


@topic
def integers_off_by_one(facts: Facts) -> Words:
    return Words(
        "The values that differ do so by 1, as when a float lies near a threshold or a tie.",
        f"If they come from floats, {_judge(facts)}; otherwise this is a bug.",
    )


@topic
def integers_differ(facts: Facts) -> Words:
    return Words(
        "The integers differ by more than 1, with no simple pattern.",
        "Look for overflow, a narrower integer type, or another rule for division or ties.",
    )


@topic
def integer_ties(facts: Facts) -> Words:
    return Words("If these are indices of nearly equal floats, both may be right; judge can tell.")
