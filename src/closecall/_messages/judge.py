"""What the judge says about a pass, and about a test that decides nothing."""

import math

from .registry import Facts, Wording, add_templates, message, share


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


add_templates(
    harmless_order=Wording(
        "{runs} runs gave {results} different results, all within rounding: only the order of the"
        " work changes.",
        "Keep the kernel, and compare its runs with the tolerance above, not bit for bit.",
    ),
    marginal=Wording(
        "The error is slightly beyond what rounding explains, and has no pattern.",
        "Try other inputs, larger ones, or a wider dtype: a real fault will stand out more.",
    ),
    ill_conditioned=Wording(
        "Rounding alone can change this result entirely, so any output would pass.",
        "Use inputs that cancel less or are better conditioned, or a wider dtype.",
    ),
    edge_of_domain=Wording(
        "Rounding alone decides whether {amount:count element} will be finite; the rest is right.",
        "Move the inputs away from the edge: a root or log of nearly 0, or a singular matrix.",
    ),
    step_overflows=Wording(
        "A step of the reference itself ({step}) leaves the range of {format} at this input, which"
        " accounts for every wrong element.",
        "Scale the inputs, or keep that step in a wider format on both sides.",
    ),
    close_decision=Wording(
        "The reference branches, or sets a shape, on a comparison that rounding can flip.",
        "Move the inputs away from the threshold, and judge again.",
    ),
    random_reference=Wording(
        "The reference draws random numbers, and the output may come from other draws.",
        "Pass the random values in as an argument, or give actual as a callable that draws alike.",
    ),
    free_phase=Wording(
        "The output has other signs or phases than the reference, which is free to choose them.",
        "Judge something that does not depend on them, such as the product of the factors.",
    ),
    analysis_failed=Wording(
        "closecall could not finish its analysis ({reason}).",
        "If memory ran out, try a smaller input. Otherwise report evidence['traceback'].",
    ),
    unfaithful_tape=Wording(
        "The recorded ops do not reproduce the reference's own output.",
        "Look for a kernel in the reference that bypasses PyTorch, and use plain ops there.",
    ),
    other_path=Wording(
        "The reference gives another result while it is recorded, as a fused fast path can.",
        "Switch that path off (torch.backends.mha.set_fastpath_enabled(False)), or mask the outputs"
        " that it leaves undefined.",
    ),
    opaque_reference=Wording(
        "Part of the reference runs outside PyTorch (NumPy, a raw kernel or fused dropout), so its"
        " exact result is unknown.",
        "Write that part with plain PyTorch ops, or use closecall.compare on the two outputs.",
    ),
    reads_floats=Wording(
        "The reference turns a computed value into a Python number, whose rounding is not seen.",
        "Keep that value as a tensor: drop the .item(), float() or .tolist().",
    ),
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


# Notes beside a verdict


@message
def lossy_reference(facts: Facts) -> Wording:
    size = f"off by {share(facts['error'])}" if math.isfinite(facts["error"]) else "not finite"
    return Wording(f"The reference's own {facts['dtype']} run is {size}, which is beyond rounding.")


add_templates(
    replayed_by_itself=Wording(
        "The exact result uses PyTorch's float64 CPU {ops:list}; a fault in that very kernel would"
        " not show."
    ),
    fallback_used=Wording("No rule of its own, so a general error model: {ops:list}."),
    needs_narrow_operands=Wording(
        "It passes only because TF32 or bfloat16 products are switched on."
    ),
    more_than_operands=Wording(
        "It fails even with {format} operands allowed: there is a second fault."
    ),
    operands_too=Wording("Products also have {format} operands; the figures above allow that."),
    small_fault=Wording(
        "The error is no larger than rounding may give, but it has this fault's pattern."
    ),
    far_above_reference=Wording(
        "The error is {times:number} times the reference's own. The contract allows that for the"
        " worst kernel; if this one should do better, try a smaller input."
    ),
    little_room=Wording(
        "The error is at the top of what the contract allows, where a small fault could hide. If"
        " the kernel works in float32 inside, judge it with precision='strict'."
    ),
    nothing_finite=Wording(
        "Every element is NaN or infinite on both sides, so this input shows little."
    ),
    varies=Wording("{runs} runs gave {results} different results."),
)
