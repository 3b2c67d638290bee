import random
from dataclasses import replace

from closecall import Tolerance, Verdict
from closecall._output.results.baseline import against_baseline
from closecall._output.results.entry import Entry
from closecall._output.results.exports import overrides
from closecall._output.results.grouping import group
from closecall._output.results.root_causes import with_root_causes


def entry(op, kind, primitives, suspects=None, sample="0", tolerance=None, **extras):
    extras |= {"primitives": primitives.split(), "suspects": suspects, "sample": sample}
    verdict = Verdict(kind=kind, tolerance=tolerance)
    return Entry(f"toy/{op}/float32/{sample}", verdict, "float32", op, "toy", extras=extras)


def groups(*entries):
    found = group(with_root_causes(list(entries)))[1]
    return {each.name: sorted(test.split("/")[1] for test in each.tests) for each in found}


def test_the_fewest_primitives_that_passing_tests_lack():
    assert groups(
        entry("a", "error", "mul erf"),
        entry("b", "error", "add erf exp"),
        entry("c", "error", "erf sum log"),
        entry("d", "rounding", "mul add"),
    ) == {"error: erf": ["a", "b", "c"]}


def test_a_primitive_that_fails_alone_is_guilty_though_small_samples_pass():
    assert groups(
        entry("sum", "rounding", "sum"),
        entry("sum", "bug", "sum", ["sum"], sample="long"),
        entry("softmax", "bug", "exp sum div", []),
    ) == {"bug: sum": ["softmax", "sum"]}


def test_no_primitive_is_named_without_evidence():
    assert groups(entry("gelu", "error", "erf mul"), entry("fused", "bug", "exp sum", [])) == {
        "bug: fused as a whole": ["fused"],
        "error: gelu as a whole": ["gelu"],
    }


def test_what_the_cpu_shares_is_a_group_apart_and_last():
    found = groups(
        entry("a", "bug", "sum", ["sum"], shared_with_cpu=True),
        entry("b", "bug", "sum", ["sum"]),
    )
    assert list(found.items()) == [("bug: sum", ["b"]), ("bug: sum (the CPU fails too)", ["a"])]


def test_the_order_of_arrival_does_not_matter():
    entries = [entry("a", "error", "erf exp", sample=str(number)) for number in range(12)]
    shuffled = random.Random(0).sample(entries, len(entries))
    assert with_root_causes(shuffled) == with_root_causes(entries)
    assert [each.test for each in with_root_causes(shuffled)] == [each.test for each in entries]


def test_an_override_covers_every_sample_and_is_withheld_from_a_faulty_op():
    first, second = (Tolerance(rtol=r, atol=a, detects=None) for r, a in ((1e-5, 1e-3), (2e-5, 0)))
    (found,) = overrides(
        [
            entry("a", "rounding", "mm", tolerance=first),
            entry("a", "rounding", "mm", sample="1", tolerance=second),
            entry("b", "rounding", "sum", tolerance=first),
            entry("b", "bug", "sum", sample="long"),
        ]
    )
    assert found["op"] == "a"
    assert found["code"] == "toleranceOverride({torch.float32: tol(atol=0.001, rtol=2e-05)})"


def test_an_ops_only_primitive_is_blamed_unless_it_passes_elsewhere():
    wrong = entry("matmul", "bug", "mm", [])
    assert list(groups(wrong, entry("mm", "rounding", "mm", backward=True))) == ["bug: mm"]
    assert list(groups(wrong, entry("mm", "rounding", "mm"))) == ["bug: matmul as a whole"]


def test_a_crash_in_large_samples_is_one_cause():
    assert groups(
        entry("sum", "rounding", "sum"),
        entry("sum", "error", "sum", sample="long"),
        entry("masked.sum", "error", "sum where", sample="long"),
    ) == {"error: sum": ["masked.sum", "sum"]}


def test_a_known_fault_that_has_grown_is_worse():
    def sized(error):
        known = entry("a", "bug", "exp")
        return replace(known, verdict=Verdict(kind="bug", evidence={"relative_error": error}))

    changes = [against_baseline([sized(now)], [sized(1e-4)])[0][0] for now in (2e-4, 0.5)]
    assert [each.extras["change"] for each in changes] == ["same", "worse"]
