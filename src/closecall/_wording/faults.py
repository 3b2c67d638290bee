"""What the judge says about a fault that it has traced to a step of the program."""

import math

from .topics import Facts, Words, count, number, topic

_TF32_SWITCHES = {
    "matmul": "torch.backends.cuda.matmul.allow_tf32 = False",
    "convolution": "torch.backends.cudnn.allow_tf32 = False",
}
OTHER_STACKS = "Triton: input_precision='ieee'; JAX: precision='highest'; ONNX Runtime: use_tf32=0"
_STEPS = {
    **{"mm": "matrix product", "bmm": "matrix product", "mul": "product", "div": "quotient"},
    **{"add": "addition", "sub": "subtraction", "rsub": "subtraction", "pow": "power"},
}


def _step(facts: Facts) -> str:
    return str(_STEPS.get(facts["step"], facts["step"] or "step"))


def _proof(facts: Facts) -> str:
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


@topic
def narrow_operands(facts: Facts) -> Words:
    format, products = facts["format"], facts["products"]
    how = {True: "truncated", False: "rounded", None: "cut"}[facts["truncated"]]
    name = "TF32" if format == "tf32" else format
    if format == "tf32":
        switches = " and ".join(_TF32_SWITCHES[each] for each in products)
        advice = f"Set {switches} ({OTHER_STACKS}); or keep it and pass precision='tf32'."
    elif format.startswith("bfloat16"):
        advice = (
            "Check autocast, torch.set_float32_matmul_precision, ONEDNN_DEFAULT_FPMATH_MODE and"
            f" JAX's precision; or keep it with Precision(matmul_operands='{format}')."
        )
    else:
        advice = f"Look for autocast, or a cast to {format} before the product."
    subject = " and ".join(products).capitalize()
    return Words(f"{subject} operands are {how} to {name}: {_proof(facts)}.", advice)


@topic
def narrow_accumulator(facts: Facts) -> Words:
    format = facts["format"]
    wider = "float64" if format == "float32" else "float32"
    switch = " On CUDA, check allow_fp16_accumulation." if format == "float16" else ""
    return Words(
        f"A sum is accumulated in {format}: {_proof(facts)}.",
        f"Keep the running sum in {wider}, and round once at the end.{switch}",
    )


@topic
def narrow_intermediate(facts: Facts) -> Words:
    format, step = facts["format"], _step(facts)
    what = {
        "result": f"The result of the {step} passes through {format}",
        "inputs": f"An input of the {step} passes through {format}",
        "constant": f"A constant is held in {format}",
        "epilogue": f"The steps after the last sum are done in {format}",
        "all": f"The work is done in {format}",
        "somewhere": f"Some step passes through {format}",
    }[facts["what"]]
    suspect = "literal or scalar argument" if facts["what"] == "constant" else "cast or variable"
    return Words(f"{what}: {_proof(facts)}.", f"Look for a {format} {suspect} in the kernel.")


@topic
def matrix_unit(facts: Facts) -> Words:
    if facts["habit"] == "toward-zero":
        return Words(
            "The error fits a product whose sum is rounded toward zero, as on tensor cores.",
            "If this ran on a GPU, pass precision='cuda'.",
        )
    return Words(
        f"The error fits a product whose partial sums are stored in {facts['format']}.",
        "Set torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction (or bf16) to False;"
        " or keep it and pass precision='cuda'.",
    )


@topic
def flushed_inside(facts: Facts) -> Words:
    return Words(
        "The error fits subnormal inputs or steps being taken as zero.",
        "Turn off flush-to-zero, or allow it with Precision(flush_to_zero=True).",
    )


@topic
def loss_shared(facts: Facts) -> Words:
    return Words(
        f"The reference's own {facts['format']} kernel makes the same error, which float64 does"
        f" not: both seem to work in {facts['format']} inside.",
        "Cast to float32 around this op, on both sides.",
    )


@topic
def kernel_overflows(facts: Facts) -> Words:
    return Words(
        f"The {_step(facts)} leaves the range of {facts['format']}, which accounts for every wrong"
        " element. The reference does that step in a wider format.",
        "Cast to float32 before that step.",
    )


@topic
def truncated_store(facts: Facts) -> Words:
    return Words(
        f"The output is the exact result truncated to {facts['format']}, and not rounded.",
        "Convert with round-to-nearest, not by dropping the low bits.",
    )


@topic
def other_algebra(facts: Facts) -> Words:
    return Words(
        "The output is right to a few ulp of its large elements, but its small ones have lost"
        " digits that the reference's formula keeps.",
        "If the kernel's formula is meant to differ, write the reference in that form.",
    )


@topic
def wrong_choice(facts: Facts) -> Words:
    return Words(
        f"At {count(facts['amount'], 'place')}, the index is repeated or points at a value that"
        " does not tie with the right one.",
        "Check the comparison, and how partial results carry their indices.",
    )


@topic
def other_tie(facts: Facts) -> Words:
    return Words(
        "The indices point at equal values, but not at the first of them, as PyTorch's do.",
        "Break ties toward the lower index; or, if any will do, judge the values.",
    )


@topic
def fast_math(facts: Facts) -> Words:
    return Words(
        "The error fits approximate elementary functions, but no replay matched it exactly.",
        "Build without fast math to confirm it; or allow it with Precision(math_library='fast').",
    )


@topic
def cancelling_formula(facts: Facts) -> Words:
    return Words(
        f"The kernel seems to compute {facts['formula']}, which cancels: {_proof(facts)}.",
        "Use a form that does not subtract nearly equal numbers, as the reference does.",
    )


@topic
def other_gelu(facts: Facts) -> Words:
    return Words(
        f"GELU is computed in its {facts['used']} form, and the reference uses {facts['due']}:"
        f" {_proof(facts)}.",
        "Use the same form on both sides (the `approximate` argument in PyTorch).",
    )


@topic
def misplaced_epsilon(facts: Facts) -> Words:
    return Words(
        f"The epsilon is added {facts['used']} the square root, and the reference adds it"
        f" {facts['due']}: {_proof(facts)}.",
        "Add it in the same place on both sides.",
    )


@topic
def lost_terms(facts: Facts) -> Words:
    lost = "term" if facts["lost"] == 1 else count(facts["lost"], "term")
    return Words(
        f"A sum of {facts['terms']:,} leaves out its last {lost}: {_proof(facts)}.",
        "Check the loop bound, and the mask or loop that handles the remainder.",
    )


@topic
def miscounted_terms(facts: Facts) -> Words:
    amount, first, last = facts["amount"], facts["first"], facts["last"]
    which = f"term {first}" if amount == 1 else f"terms {first}..{last}"
    if amount != last - first + 1:
        which = f"{amount:,} of the {which}"
    what = f"takes {which} twice" if facts["twice"] else f"leaves out {which}"
    return Words(
        f"A sum of {facts['terms']:,} {what}: {_proof(facts)}.",
        "Check where one block or split of the sum ends and the next begins.",
    )


@topic
def small_values_zeroed(facts: Facts) -> Words:
    return Words(
        f"Every value up to {number(facts['below'])} has become zero; the rest is right.",
        "Look for a threshold, a clamp or an early exit for small values.",
    )


@topic
def wrong_constant(facts: Facts) -> Words:
    """The factor is a fit, good to a few percent of its distance from 1, or to 1e-3 near 0."""
    factor, due = facts["factor"], facts["due"]
    is_count = due is not None and due > 1 and due % 1 == 0
    if is_count and abs(abs(math.log(abs(factor) or 1)) / math.log(due / (due - 1)) - 1) < 0.03:
        what = f"The {_step(facts)} is off by the ratio of {due:,.0f} to {due - 1:,.0f}"
    elif due is not None and not (is_count and 0.1 < due * factor % 1 < 0.9):
        digits = next((n for n in range(3, 12) if abs(factor - 1) > 10.0 ** (2 - n)), 12)
        used = 0 if abs(factor) < 1e-3 else due * factor
        what = f"The {_step(facts)} uses {number(used, digits)} for {number(due, digits)}"
    elif abs(factor) < 1e-2:
        what = f"The term that the {_step(facts)} gives is missing"
    else:
        near_one = abs(factor - 1) < 1e-2
        text = f"1 {'+' if factor > 1 else '-'} {number(abs(factor - 1), 3)}"
        what = (
            f"The result of the {_step(facts)} is {text if near_one else number(factor, 4)} times"
        )
        what += " what it should be"
    return Words(
        f"{what}: {_proof(facts)}.", "Check the constants there: an epsilon, a scale, N or N - 1."
    )


@topic
def wrong_count(facts: Facts) -> Words:
    return Words(
        f"The kernel divides by {facts['used']:,} where the reference divides by"
        f" {facts['due']:,}: {_proof(facts)}.",
        "Check the divisor there: N or N - 1 (`correction` in torch.var, `ddof` in NumPy).",
    )


@topic
def wrong_epsilon(facts: Facts) -> Words:
    due, used = number(facts["due"]), facts["used"]
    what = f"The epsilon of {due} is missing, or far smaller"
    if used:
        what = f"The epsilon is about {number(used)} where the reference has {due}"
    return Words(
        f"{what}: {_proof(facts)}.",
        "Pass the reference's epsilon to the kernel, and add it at the same step (under the root).",
    )


@topic
def unexplained(facts: Facts) -> Words:
    return Words(
        "The error is beyond rounding, and no loss of precision looks like it.",
        "Compare the two formulas; judge the steps one at a time to find where they part.",
    )


@topic
def wrong_integers(facts: Facts) -> Words:
    return Words(
        "Whole-number results differ, and no rounding before them can account for that.",
        "Look at the inputs of the first wrong element; check for overflow and rounding modes.",
    )


@topic
def not_real(facts: Facts) -> Words:
    return Words(
        "The output has imaginary parts, where a real result was expected.",
        "Check the output's dtype, and look for a missing abs() or .real.",
    )


@topic
def race(facts: Facts) -> Words:
    return Words(
        f"{facts['runs']} runs on the same input differ from each other by more than rounding.",
        "Look for a missing barrier or atomic, memory that is read before it is written, or a"
        " random generator of the kernel's own.",
    )
