"""What can be said of a failure from its message alone."""

from .causes import OTHER_STACKS
from .registry import Facts, Wording, add_templates, count, message, number, share

JUDGE_SAVED = "closecall judge actual.npy --reference reference.py:function --inputs inputs.npz"


def to_decide(facts: Facts, goal: str = "To decide") -> str:
    first = "save the output and its inputs, and " if facts["command"] == JUDGE_SAVED else ""
    return f"{goal}, {first}run: {facts['command']}"


def _name(format: str) -> str:
    return "TF32" if format == "tf32" else format


# Failures with no values


@message
def log_name_only(facts: Facts) -> Wording:
    listed = f"; it is listed with {facts['follows']}" if "follows" in facts else ""
    return Wording(f"The log gives only this test's name{listed}.", to_decide(facts))


@message
def log_no_numbers(facts: Facts) -> Wording:
    return Wording(f"The message has no numbers to go by: {facts['headline']}", to_decide(facts))


add_templates(
    log_unread=Wording(
        "The log shows a failure in a form that closecall cannot read: {headline}",
        "Read the log itself, or triage the runner's JUnit XML (pytest --junitxml=report.xml).",
    ),
    log_exception=Wording("The test raised {headline}"),
    log_unsupported=Wording("A kernel or a feature is missing: {headline}"),
    log_narrow_values=Wording(
        "The {stored} results are {format} numbers in all {shown:count printed place}, and the"
        " expected values are not.",
        "Look for a cast to {format}, or a kernel that lacks {stored}.",
    ),
    log_flushed=Wording(
        "The failing results are zero where subnormal {stored} values were expected.",
        "Check the device's flush-to-zero mode.",
    ),
    log_garbage=Wording(
        "The results are subnormals such as {example:number}: the bits of an address or an integer,"
        " not of a computed value.",
        "Look for an output that is never written, or is read after it was freed.",
    ),
    log_both_non_finite=Wording(
        "Both results are NaN or infinite, so the comparison shows nothing.",
        "Test with inputs that give finite results.",
    ),
    log_no_mismatch=Wording(
        "The check failed, yet its message finds no difference: the data changed in between.",
        "Look for a missing synchronisation, or memory that is written after it was returned.",
    ),
    log_long_sum_lead=Wording(
        "About {ulp:number} ulp of float32 is what a long or cancelling sum gives, and what a wrong"
        " epsilon gives."
    ),
    log_steps_lead=Wording(
        "The largest error may be only {steps:count step} of {unit}; a large relative error is"
        " usual where results cancel."
    ),
    log_outlier_lead=Wording(
        "Few elements are far off: an edge case or a race, or else a tie or a threshold."
    ),
    log_near_miss_lead=Wording(
        "It misses the tolerance by a factor under 2, as both rounding and small bugs do."
    ),
)


@message
def log_crash(facts: Facts) -> Wording:
    ended = "ran out of time" if facts["symptom"] == "timeout" else "crashed"
    return Wording(f"The process {ended}: {facts['headline']}", "Later tests may not have run.")


@message
def log_attribute(facts: Facts) -> Wording:
    sides = f": {facts['actual']} against {facts['expected']}" if "actual" in facts else ""
    return Wording(f"The results differ in {facts['attribute']}{sides}.")


@message
def log_bound(facts: Facts) -> Wording:
    limit = f"its limit of {number(facts['limit'])}" if "limit" in facts else "its limit"
    text = f"A measure of {number(facts['measured'])} is over {limit}"
    return Wording(f"{text}; the message shows neither a dtype nor a scale.", to_decide(facts))


# Verdicts


@message
def log_verdict(facts: Facts) -> Wording:
    return Wording(facts["printed"])


@message
def log_rounding(facts: Facts) -> Wording:
    unit = f" of {facts['unit']}" if facts["unit"] else ""
    size = f"{number(facts['ulp'])} ulp{unit}"
    found = {
        "counted": f"The arrays are at most {size} apart",
        "own": f"No failing element is off by more than about {size}",
        "scale": f"The largest error is {size} at the size of the printed values",
        "steps": f"The largest error is exactly {size}, as a sum in another order leaves",
        "absolute": f"The largest error is {size} at 1, and leaves nine digits of every element",
    }[facts["basis"]]
    limit = f"the limit was {number(round(facts['limit_ulp']))} ulp"
    return Wording(f"{found}; {limit}.", to_decide(facts, "For a firm answer and a tolerance"))


@message
def log_narrow_size(facts: Facts) -> Wording:
    return Wording(
        f"The {facts['stored']} results are off by up to {share(facts['relative'])},"
        f" which is what rounding to {_name(facts['format'])} gives.",
        to_decide(facts, "To find the step"),
    )


@message
def log_relation(facts: Facts) -> Wording:
    found = {
        "zeros": "zero",
        "sign": "the expected ones with the opposite sign",
        "conjugate": "the expected ones with the sign of one part changed",
        "scale": f"{number(facts.get('factor', 1), 4)} times the expected ones",
        "offset": f"the expected ones plus {number(facts.get('offset', 0), 4)}",
        "layout": "the expected ones in another order",
    }[facts["relation"]]
    text = f"All {facts['shown']:,} failing values that are printed are {found}."
    return Wording(text, to_decide(facts, "To find the step"))


@message
def log_tile(facts: Facts) -> Wording:
    spans = ", ".join(str(a) if a == b else f"{a}..{b}" for a, b in facts["where"]["ranges"])
    part = {
        "block": "one aligned block",
        "tail": "the tail after the last whole tile",
        "row": "one row",
    }
    return Wording(
        f"The count of {facts['count']:,} and both printed indices fit {part[facts['pattern']]},"
        f" {spans}; rounding does not pick a {facts['pattern']}.",
        to_decide(facts, "To confirm it"),
    )


@message
def log_zeros(facts: Facts) -> Wording:
    return Wording(
        "The largest relative error is exactly 1, as when results are zero or never written.",
        to_decide(facts, "To see where"),
    )


@message
def log_gross(facts: Facts) -> Wording:
    if facts["typical"] and facts["typical"] > 0.05:
        found = f"The printed values are off by {share(facts['typical'])} in norm"
    else:
        found = (
            f"Errors reach {number(facts['largest'])} in {share(facts['share'])} of the elements"
        )
    return Wording(f"{found}, which no precision explains.", to_decide(facts, "To see where"))


@message
def log_integers(facts: Facts) -> Wording:
    text = f"Integers differ by up to {facts['largest']:,}, and integers do not round."
    return Wording(text, "Look for overflow, or another rule for division, ties or order.")


@message
def log_non_finite(facts: Facts) -> Wording:
    side = facts["non_finite_in"]
    text = f"Only the {side} result holds NaN or infinity." if side else None
    text = (
        text or "There is NaN or infinity in the results; the message does not say on which side."
    )
    return Wording(text, to_decide(facts, "To find where it arises"))


# Too little evidence, and leads


@message
def log_undecided(facts: Facts) -> Wording:
    unit = facts["unit"] or "an unknown dtype"
    if facts["typical"]:
        found = f"The printed values differ by {share(facts['typical'])} in norm, in {unit}"
    elif facts["largest"]:
        found = f"The largest error is {number(facts['largest'])}, in {unit}"
    elif facts["ulp"]:
        found = f"The arrays are up to {number(facts['ulp'])} ulp apart, in {unit}"
    else:
        return log_no_numbers(facts)
    doubt = "that alone cannot tell rounding from a fault"
    if "lead" in facts:
        doubt = f"{_name(facts['lead'])} is the lead, but a bug can have that size too"
    return Wording(f"{found}; {doubt}.", to_decide(facts))


@message
def log_integer_ties(facts: Facts) -> Wording:
    return Wording(
        f"Integers differ by up to {facts['largest']:,}; if they are indices or quantised floats,"
        " a near-tie may explain that, and otherwise it is a bug.",
        to_decide(facts),
    )


@message
def log_size_lead(facts: Facts) -> Wording:
    text = (
        f"A relative error near {share(facts['relative'])} is the size of {_name(facts['format'])}"
    )
    if facts["format"] != "tf32":
        return Wording(f"{text}: look for a cast, autocast, or a setting of matmul precision.")
    switch = 'PyTorch: torch.backends.fp32_precision = "ieee"'
    tensorflow = "TensorFlow: enable_tensor_float_32_execution(False)"
    return Wording(f"{text} or float16. Try without TF32 ({switch}; {OTHER_STACKS}; {tensorflow}).")


def _sides(facts: Facts) -> str:
    return (
        f"{number(facts['analytical'], 4)} where the numerical is {number(facts['numerical'], 4)}"
    )


def _grid(facts: Facts) -> str:
    quotient = f"2^{facts['exponent']} / {number(2 * facts['step'])}"
    return f"Every numerical entry is a multiple of {number(facts['grid'], 5)} = {quotient}"


@message
def log_jacobian_grid(facts: Facts) -> Wording:
    return Wording(
        f"{_grid(facts)}, so the float64 forward rounds to float32.",
        "Look in the forward, not the backward: a cast, or a fused step that lacks float64.",
    )


@message
def log_coarse_differences(facts: Facts) -> Wording:
    return Wording(
        f"{_grid(facts)}: finite differences in {facts['unit']} are too coarse to check anything.",
        to_decide(facts, "Use float64 inputs; or to judge it as it is"),
    )


add_templates(
    log_difference_noise=Wording(
        "The error is within the noise of a {unit} difference with a step of {step:number}, which"
        " would hide a small fault too.",
        "To decide, run it in float64: JAX_ENABLE_X64=1, with float64 inputs.",
    ),
    log_gradient_non_finite=Wording(
        "The analytical Jacobian holds NaN or infinity, and the numerical one is finite.",
        "Look for 0 * inf or 0 / 0 in the backward.",
    ),
)


@message
def log_zero_gradient(facts: Facts) -> Wording:
    text = "The analytical Jacobian is all zero, and the numerical one is not"
    if facts["jumps"]:
        text += "; but that is of the order of 1/step, so the function may be random too"
    return Wording(f"{text}.", "Look for a detach, or a saved tensor that is lost before backward.")


@message
def log_wrong_gradient(facts: Facts) -> Wording:
    return Wording(
        f"The Jacobians differ in {count(facts['count'], 'printed place')}, by more than any"
        f" rounding; the analytical is {_sides(facts)}.",
        to_decide(facts, "To confirm it"),
    )


@message
def log_jacobians_differ(facts: Facts) -> Wording:
    return Wording(
        f"The analytical derivative is {_sides(facts)}; too little is printed to tell a wrong"
        f" backward from a kink, or from a forward too coarse for differences in {facts['unit']}.",
        to_decide(facts),
    )


@message
def log_jacobian_unseen(facts: Facts) -> Wording:
    return Wording("The Jacobians differ, but no differing entry is printed.", to_decide(facts))


@message
def log_kink(facts: Facts) -> Wording:
    return Wording(
        f"The numerical derivative, {number(facts['numerical'], 4)}, is halfway between two"
        " slopes: the input lies on a kink or a tie.",
        "Move the input off the kink.",
    )


@message
def log_jump(facts: Facts) -> Wording:
    why = "gives other results on each call" if facts["is_random"] else "jumps at this input"
    return Wording(
        f"The numerical derivative reaches {number(facts['numerical'])}, of the order of 1/step:"
        f" the function {why}.",
        "Seed it before each call; if it draws nothing, look for a race or unset memory."
        if facts["is_random"]
        else "Move the input off the jump, or compare something that is continuous.",
    )


@message
def log_jacobian_non_finite(facts: Facts) -> Wording:
    which = "Both Jacobians hold" if facts["both"] else "The numerical Jacobian holds"
    return Wording(
        f"{which} NaN or infinity, so the check decides nothing.",
        "Run the sample on the CPU: if its forward is finite there, this forward is at fault.",
    )


@message
def log_not_reentrant(facts: Facts) -> Wording:
    return Wording(
        "Two runs of the backward differ, by an amount that is not printed: atomic additions"
        " give last-bit differences, and a race gives more.",
        to_decide(facts),
    )
