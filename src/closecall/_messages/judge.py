"""What the judge says about a pass, and about a test that decides nothing."""

import math

from .registry import Facts, Wording, count, message, number, share


def too_blunt(resolution: float | None, detect: float) -> str:
    if resolution is None:
        return f"closecall: the exact result is all zeros, so a {share(detect)} fault cannot show."
    return (
        f"closecall: this test sees only faults of {share(resolution)} or more, and detect asks"
        f" for {share(detect)}. Use a wider dtype, shorter sums, or precision='strict'."
    )


@message
def within_rounding(facts: Facts) -> Wording:
    if "reference_error" in facts:
        return Wording(
            "The output is within rounding of the exact result; the reference is the lossy side.",
            "Keep the kernel. Run the reference in a wider dtype, or use assert_matches.",
        )
    if not facts.get("relative_error"):
        return Wording("The output equals the exact result.")
    return Wording(
        "The output is within rounding of the exact result.",
        "Keep the kernel. If a test fails on it, use the tolerance above or assert_matches.",
    )


@message
def harmless_order(facts: Facts) -> Wording:
    return Wording(
        f"{facts['runs']} runs gave {facts['results']} different results, all within rounding:"
        " only the order of the work changes.",
        "Keep the kernel, and compare its runs with the tolerance above, not bit for bit.",
    )


@message
def marginal(facts: Facts) -> Wording:
    return Wording(
        "The error is slightly beyond what rounding explains, and has no pattern.",
        "Try other inputs, larger ones, or a wider dtype: a real fault will stand out more.",
    )


@message
def ill_conditioned(facts: Facts) -> Wording:
    return Wording(
        "Rounding alone can change this result entirely, so any output would pass.",
        "Use inputs that cancel less or are better conditioned, or a wider dtype.",
    )


@message
def edge_of_domain(facts: Facts) -> Wording:
    return Wording(
        f"Rounding alone decides whether {count(facts['amount'], 'element')} will be finite;"
        " the rest is right.",
        "Move the inputs away from the edge: a root or log of nearly 0, or a singular matrix.",
    )


@message
def step_overflows(facts: Facts) -> Wording:
    return Wording(
        f"A step of the reference itself ({facts['step']}) leaves the range of"
        f" {facts['format']} at this input, which accounts for every wrong element.",
        "Scale the inputs, or keep that step in a wider format on both sides.",
    )


@message
def close_decision(facts: Facts) -> Wording:
    return Wording(
        "The reference branches, or sets a shape, on a comparison that rounding can flip.",
        "Move the inputs away from the threshold, and judge again.",
    )


@message
def random_reference(facts: Facts) -> Wording:
    return Wording(
        "The reference draws random numbers, and the output may come from other draws.",
        "Pass the random values in as an argument, or give actual as a callable that draws alike.",
    )


@message
def free_phase(facts: Facts) -> Wording:
    return Wording(
        "The output has other signs or phases than the reference, which is free to choose them.",
        "Judge something that does not depend on them, such as the product of the factors.",
    )


@message
def cannot_follow(facts: Facts) -> Wording:
    op = facts["where"].get("op")
    subject = f"The op {op}" if op else "The reference"
    return Wording(
        f"{subject} cannot be replayed: {facts['reason']}.",
        "Write that part of the reference with plain PyTorch ops.",
    )


@message
def too_large(facts: Facts) -> Wording:
    need, _, advice = facts["reason"].partition("; ")
    return Wording(f"This is too large to judge: {need}.", f"{advice.capitalize()}.")


@message
def analysis_failed(facts: Facts) -> Wording:
    return Wording(
        f"closecall could not finish its analysis ({facts['reason']}).",
        "If memory ran out, try a smaller input. Otherwise report evidence['traceback'].",
    )


@message
def unfaithful_tape(facts: Facts) -> Wording:
    return Wording(
        "The recorded ops do not reproduce the reference's own output.",
        "Look for a kernel in the reference that bypasses PyTorch, and use plain ops there.",
    )


@message
def other_path(facts: Facts) -> Wording:
    return Wording(
        "The reference gives another result while it is recorded, as a fused fast path can.",
        "Switch that path off (torch.backends.mha.set_fastpath_enabled(False)), or mask the"
        " outputs that it leaves undefined.",
    )


@message
def opaque_reference(facts: Facts) -> Wording:
    return Wording(
        "Part of the reference runs outside PyTorch (NumPy, a raw kernel or fused dropout), so"
        " its exact result is unknown.",
        "Write that part with plain PyTorch ops, or use closecall.compare on the two outputs.",
    )


@message
def reads_floats(facts: Facts) -> Wording:
    return Wording(
        "The reference turns a computed value into a Python number, whose rounding is not seen.",
        "Keep that value as a tensor: drop the .item(), float() or .tolist().",
    )


# Notes beside a verdict


@message
def lossy_reference(facts: Facts) -> Wording:
    size = f"off by {share(facts['error'])}" if math.isfinite(facts["error"]) else "not finite"
    return Wording(f"The reference's own {facts['dtype']} run is {size}, which is beyond rounding.")


@message
def replayed_by_itself(facts: Facts) -> Wording:
    return Wording(
        f"The exact result uses PyTorch's float64 CPU {', '.join(facts['ops'])};"
        " a fault in that very kernel would not show."
    )


@message
def fallback_used(facts: Facts) -> Wording:
    return Wording(f"No rule of its own, so a general error model: {', '.join(facts['ops'])}.")


@message
def needs_narrow_operands(facts: Facts) -> Wording:
    return Wording("It passes only because TF32 or bfloat16 products are switched on.")


@message
def more_than_operands(facts: Facts) -> Wording:
    return Wording(
        f"It fails even with {facts['format']} operands allowed: there is a second fault."
    )


@message
def operands_too(facts: Facts) -> Wording:
    return Wording(f"Products also have {facts['format']} operands; the figures above allow that.")


@message
def small_fault(facts: Facts) -> Wording:
    return Wording(
        "The error is no larger than rounding may give, but it has this fault's pattern."
    )


@message
def far_above_reference(facts: Facts) -> Wording:
    return Wording(
        f"The error is {number(facts['times'])} times the reference's own. The contract allows"
        " that for the worst kernel; if this one should do better, try a smaller input."
    )


@message
def little_room(facts: Facts) -> Wording:
    return Wording(
        "The error is at the top of what the contract allows, where a small fault could hide."
        " If the kernel works in float32 inside, judge it with precision='strict'."
    )


@message
def nothing_finite(facts: Facts) -> Wording:
    return Wording("Every element is NaN or infinite on both sides, so this input shows little.")


@message
def varies(facts: Facts) -> Wording:
    return Wording(f"{facts['runs']} runs gave {facts['results']} different results.")
