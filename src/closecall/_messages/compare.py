"""What `compare` can say, with no program to go by."""

from .registry import MESSAGES, Facts, Wording, message, number


def _judge(facts: Facts) -> str:
    if facts.get("saved"):
        return "run closecall judge ACTUAL --reference file.py:name --inputs FILE"
    return "call closecall.judge(actual, reference, args)"


@message
def within_ulp(facts: Facts) -> Wording:
    limit = f"the limit was {facts['limit_ulp']} ulp of {facts['unit']}"
    if facts["total"] == 0:
        return Wording(f"Both arrays are empty; {limit}.")
    if "close_ulp" in facts:
        unit = "" if facts["stored"] == facts["unit"] else f" of {facts['stored']}"
        found = f"No element is more than {facts['close_ulp']} ulp{unit} off"
    else:
        of = " of a typical element" if facts["cancelling"] else ""
        found = f"The errors show no pattern and reach {number(facts['largest_ulp'])} ulp{of}"
    return Wording(f"{found}; {limit}.", f"For a firm answer and a tolerance, {_judge(facts)}.")


@message
def equal_integers(facts: Facts) -> Wording:
    return Wording("The arrays are equal; for integers and booleans the limit is 0 ulp.")


@message
def unpaired_arrays(facts: Facts) -> Wording:
    lacks = facts["missing"] and f"lacks {facts['missing']}"
    adds = facts["extra"] and f"holds {facts['extra']}, which the expected one lacks"
    return Wording(
        f"The file {', and '.join(filter(None, [lacks, adds]))}.",
        "Save the same arrays from both sides, under the same names.",
    )


@message
def nothing_finite(facts: Facts) -> Wording:
    return Wording(
        "Both arrays hold only NaN or infinity, so their agreement shows nothing.",
        "Test with inputs that give finite results.",
    )


@message
def unexplained_difference(facts: Facts) -> Wording:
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
    return Wording(f"{found}; two arrays cannot show whether that is rounding.", advice)


@message
def pattern_lead(facts: Facts) -> Wording:
    return MESSAGES[facts["lead"]["finding"]](facts["lead"])


@message
def size_lead(facts: Facts) -> Wording:
    text = f"The error is as large as rounding to {' or '.join(facts['formats'])} would give"
    if facts["in_convolutions"]:
        return Wording(f"{text}; the contract allows {facts['in_convolutions']} in convolutions.")
    if "tf32" in facts["formats"]:
        return Wording(f'{text}; try torch.backends.fp32_precision = "ieee".')
    return Wording(f"{text}.")


@message
def integers_off_by_one(facts: Facts) -> Wording:
    return Wording(
        "The values that differ do so by 1, as when a float lies near a threshold or a tie.",
        f"If they come from floats, {_judge(facts)}; otherwise this is a bug.",
    )


@message
def integers_differ(facts: Facts) -> Wording:
    return Wording(
        "The integers differ by more than 1, with no simple pattern.",
        "Look for overflow, a narrower integer type, or another rule for division or ties.",
    )


@message
def integer_ties(facts: Facts) -> Wording:
    return Wording(
        "If these are indices of nearly equal floats, both may be right; judge can tell."
    )
