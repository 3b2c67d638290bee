"""What the judge says about a cause: a loss of precision, or a bug."""

import math

from .registry import Facts, Wording, add_templates, count, message, number, phrase

_TF32_SWITCHES = {
    "matmul": "torch.backends.cuda.matmul.allow_tf32 = False",
    "convolution": "torch.backends.cudnn.allow_tf32 = False",
}
OTHER_STACKS = "Triton: input_precision='ieee'; JAX: precision='highest'; ONNX Runtime: use_tf32=0"
_STEPS = {
    **{"mm": "matrix product", "bmm": "matrix product", "mul": "product", "div": "quotient"},
    **{"add": "addition", "sub": "subtraction", "rsub": "subtraction", "pow": "power"},
}


def step_name(facts: Facts) -> str:
    return str(_STEPS.get(facts["step"], facts["step"] or "step"))


@phrase
def proof(facts: Facts) -> str:
    if "explained" in facts:
        return f"replaying that gives {min(facts['explained'], 0.999):.1%} of the error"
    if "amplitude" in facts:
        return (
            f"averaged over {count(facts['elements'], 'element')}, the error holds"
            f" {facts['amplitude']:.2f} times what that would add, and rounding would average out"
        )
    if "correlation" in facts:
        return f"a replay of that has the error's size, and correlates {facts['correlation']:.2f}"
    return "the error has that size and shape, but no replay matched it exactly"


def _contract(name: str, facts: Facts) -> str:
    """A test declares its contract with a flag, and has no argument for it."""
    return f"--closecall-precision={name}" if "sides" in facts else f"precision={name!r}"


def _or_declare(verb: str, fields: str, facts: Facts) -> str:
    """The flag takes only names."""
    return "" if "sides" in facts else f"; or {verb} it with Precision({fields})"


def _unless_absent(advice: str, facts: Facts) -> str:
    """Size and shape are all that speak for a loss that no replay gave."""
    is_replayed = {"explained", "amplitude", "correlation"} & facts.keys()
    return advice if is_replayed else f"{advice} If that is not it, treat this as a bug."


@message
def narrow_operands(facts: Facts) -> Wording:
    format, products = facts["format"], facts["products"]
    how = {True: "truncated", False: "rounded", None: "cut"}[facts["truncated"]]
    name = "TF32" if format == "tf32" else format
    if format == "tf32":
        switches = " and ".join(_TF32_SWITCHES[each] for each in products)
        advice = f"Set {switches} ({OTHER_STACKS}); or keep it and pass {_contract('tf32', facts)}."
    elif format.startswith("bfloat16"):
        otherwise = _or_declare("keep", f"matmul_operands={format!r}", facts)
        advice = (
            "Check autocast, torch.set_float32_matmul_precision, ONEDNN_DEFAULT_FPMATH_MODE and"
            f" JAX's precision{otherwise}."
        )
    else:
        advice = f"Look for autocast, or a cast to {format} before the product."
    subject = " and ".join(products).capitalize()
    return Wording(f"{subject} operands are {how} to {name}: {proof(facts)}.", advice)


@message
def narrow_accumulator(facts: Facts) -> Wording:
    format = facts["format"]
    wider = "float64" if format == "float32" else "float32"
    switch = " On CUDA, check allow_fp16_accumulation." if format == "float16" else ""
    return Wording(
        f"A sum is accumulated in {format}: {proof(facts)}.",
        _unless_absent(
            f"Keep the running sum in {wider}, and round once at the end.{switch}", facts
        ),
    )


@message
def narrow_intermediate(facts: Facts) -> Wording:
    format, step = facts["format"], step_name(facts)
    what = {
        "result": f"The result of the {step} passes through {format}",
        "inputs": f"An input of the {step} passes through {format}",
        "constant": f"A constant is held in {format}",
        "factor": f"A factor that all elements share passes through {format}",
        "epilogue": f"The steps after the last sum are done in {format}",
        "all": f"The work is done in {format}",
        "somewhere": f"Some step passes through {format}",
    }[facts["what"]]
    suspect = "literal or scalar argument" if facts["what"] == "constant" else "cast or variable"
    advice = _unless_absent(f"Look for a {format} {suspect} in the kernel.", facts)
    return Wording(f"{what}: {proof(facts)}.", advice)


@message
def matrix_unit(facts: Facts) -> Wording:
    if facts["habit"] == "toward-zero":
        return Wording(
            "The error fits a product whose sum is rounded toward zero, as on tensor cores.",
            f"If this ran on a GPU, pass {_contract('cuda', facts)}.",
        )
    return Wording(
        f"The error fits a product whose partial sums are stored in {facts['format']}.",
        "Set torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction (or bf16) to False;"
        f" or keep it and pass {_contract('cuda', facts)}.",
    )


@message
def flushed_inside(facts: Facts) -> Wording:
    return Wording(
        "The error fits subnormal inputs or steps being taken as zero.",
        f"Turn off flush-to-zero{_or_declare('allow', 'flush_to_zero=True', facts)}.",
    )


add_templates(
    loss_shared=Wording(
        "The reference's own {format} kernel makes the same error, which float64 does not: both"
        " seem to work in {format} inside.",
        "Cast to float32 around this op, on both sides.",
    ),
    truncated_store=Wording(
        "The output is the exact result truncated to {format}, and not rounded.",
        "Convert with round-to-nearest, not by dropping the low bits.",
    ),
    other_algebra=Wording(
        "The output is right to a few ulp of its large elements, but its small ones have lost"
        " digits that the reference's formula keeps.",
        "If the kernel's formula is meant to differ, write the reference in that form.",
    ),
    wrong_choice=Wording(
        "At {amount:count place}, the index is repeated or points at a value that does not tie with"
        " the right one.",
        "Check the comparison, and how partial results carry their indices.",
    ),
    other_tie=Wording(
        "The indices point at equal values, but not at the first of them, as PyTorch's do.",
        "Break ties toward the lower index; or, if any will do, judge the values.",
    ),
    cancelling_formula=Wording(
        "The kernel seems to compute {formula}, which cancels: {proof}.",
        "Use a form that does not subtract nearly equal numbers, as the reference does.",
    ),
    unexplained=Wording(
        "The error is beyond rounding, and no loss of precision looks like it.",
        "Compare the two formulas; judge the steps one at a time to find where they part.",
    ),
    wrong_integers=Wording(
        "Whole-number results differ, and no rounding before them can account for that.",
        "Look at the inputs of the first wrong element; check for overflow and rounding modes.",
    ),
    not_real=Wording(
        "The output has imaginary parts, where a real result was expected.",
        "Check the output's dtype, and look for a missing abs() or .real.",
    ),
    race=Wording(
        "{runs} runs on the same input differ from each other by more than rounding.",
        "Look for a missing barrier or atomic, memory that is read before it is written, or a"
        " random generator of the kernel's own.",
    ),
)


@message
def kernel_overflows(facts: Facts) -> Wording:
    return Wording(
        f"The {step_name(facts)} leaves the range of {facts['format']}, which accounts for every"
        " wrong element. The reference does that step in a wider format.",
        "Cast to float32 before that step.",
    )


@message
def fast_math(facts: Facts) -> Wording:
    otherwise = _or_declare("allow", "math_library='fast'", facts)
    return Wording(
        "The error fits approximate elementary functions, but no replay matched it exactly.",
        f"Build without fast math to confirm it{otherwise}.",
    )


add_templates(
    other_gelu=Wording(
        "GELU is computed in its {used} form, and the reference uses {due}: {proof}.",
        "Use the same form on both sides (the `approximate` argument in PyTorch).",
    ),
    misplaced_epsilon=Wording(
        "The epsilon is added {used} the square root, and the reference adds it {due}: {proof}.",
        "Add it in the same place on both sides.",
    ),
    small_values_zeroed=Wording(
        "Every value up to {below:number} has become zero; the rest is right.",
        "Look for a threshold, a clamp or an early exit for small values.",
    ),
    wrong_count=Wording(
        "The kernel divides by {used:,} where the reference divides by {due:,}: {proof}.",
        "Check the divisor there: N or N - 1 (`correction` in torch.var, `ddof` in NumPy).",
    ),
    mask_off_by_one=Wording(
        "The edge of a mask is off by one along the last dimension: {proof}.",
        "Check < against <= there, and whether a window counts its own position.",
    ),
)


@message
def lost_terms(facts: Facts) -> Wording:
    lost = "term" if facts["lost"] == 1 else count(facts["lost"], "term")
    return Wording(
        f"A sum of {facts['terms']:,} leaves out its last {lost}: {proof(facts)}.",
        "Check the loop bound, and the mask or loop that handles the remainder.",
    )


@message
def miscounted_terms(facts: Facts) -> Wording:
    amount, first, last = facts["amount"], facts["first"], facts["last"]
    which = f"term {first}" if amount == 1 else f"terms {first}..{last}"
    if amount != last - first + 1:
        which = f"{amount:,} of the {which}"
    what = f"takes {which} twice" if facts["twice"] else f"leaves out {which}"
    return Wording(
        f"A sum of {facts['terms']:,} {what}: {proof(facts)}.",
        "Check where one block or split of the sum ends and the next begins.",
    )


@message
def wrong_constant(facts: Facts) -> Wording:
    """The factor is a fit, good to a few percent of its distance from 1, or to 1e-3 near 0."""
    factor, due = facts["factor"], facts["due"]
    is_count = due is not None and due > 1 and due % 1 == 0
    if is_count and abs(abs(math.log(abs(factor) or 1)) / math.log(due / (due - 1)) - 1) < 0.03:
        what = f"The {step_name(facts)} is off by the ratio of {due:,.0f} to {due - 1:,.0f}"
    elif due is not None and not (is_count and 0.1 < due * factor % 1 < 0.9):
        digits = next((n for n in range(3, 12) if abs(factor - 1) > 10.0 ** (2 - n)), 12)
        used = 0 if abs(factor) < 1e-3 else due * factor
        what = f"The {step_name(facts)} uses {number(used, digits)} for {number(due, digits)}"
    elif abs(factor) < 1e-2:
        what = f"The term that the {step_name(facts)} gives is missing"
    else:
        near_one = abs(factor - 1) < 1e-2
        text = f"1 {'+' if factor > 1 else '-'} {number(abs(factor - 1), 3)}"
        text = text if near_one else number(factor, 4)
        what = f"The result of the {step_name(facts)} is {text} times what it should be"
    return Wording(
        f"{what}: {proof(facts)}.", "Check the constants there: an epsilon, a scale, N or N - 1."
    )


@message
def wrong_epsilon(facts: Facts) -> Wording:
    due, used = number(facts["due"]), facts["used"]
    what = f"The epsilon of {due} is missing, or far smaller"
    if used:
        what = f"The epsilon is about {number(used)} where the reference has {due}"
    return Wording(
        f"{what}: {proof(facts)}.",
        "Pass the reference's epsilon to the kernel, and add it at the same step (under the root).",
    )


@message
def added_epsilon(facts: Facts) -> Wording:
    places = {"log": "inside the logarithm", "sqrt": "under the root", "rsqrt": "under the root"}
    place = places.get(facts["step"], "to a divisor")
    return Wording(
        f"The kernel adds about {number(facts['used'])} {place},"
        f" and the reference does not: {proof(facts)}.",
        "Guard against zero in the same way on both sides.",
    )


@message
def skipped_step(facts: Facts) -> Wording:
    return Wording(
        f"The reference's {step_name(facts)} is left out: {proof(facts)}.",
        "Check that the kernel has that step, and that its flag or argument reaches it.",
    )


@message
def stops_early(facts: Facts) -> Wording:
    if facts["is_in_loop"]:
        return Wording(
            f"The output is that of an earlier turn of a loop: {proof(facts)}.",
            "Check the loop's bound, and which buffer holds the last turn's result.",
        )
    return Wording(
        f"The output is an earlier value, without the steps that follow it: {proof(facts)}.",
        "Check which buffer is returned, and that the last stage is launched.",
    )


@message
def swapped_values(facts: Facts) -> Wording:
    what = "pieces of one tensor" if facts["are_pieces"] else "inputs"
    return Wording(
        f"Two {what}, each of shape {facts['shape']}, have changed places: {proof(facts)}.",
        f"Check the order in which the kernel takes the {what}.",
    )
