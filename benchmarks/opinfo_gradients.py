"""Score closecall.judge_gradients on PyTorch's own OpInfo samples.

    python opinfo_gradients.py [--modes A,B] [--dtype NAME] [--samples N] [--ops A,B]
                               [--shard I/N] [--seed N] [--no-faults] [--verbose]

A sample counts if torch's gradcheck, in the fast mode of PyTorch's own suite, passes it in
float64. It is judged as it is, and again with its gradients scaled by 1.01. Samples that
gradcheck fails are judged too, and listed apart. With another --dtype or --modes, gradcheck is
not asked, and samples with no derivative in those modes are left out. So are the few with over
100,000 inputs (grid_sampler_3d), which take minutes each.

The exit status is 0 when closecall never raises, calls at least 98% of the samples rounding,
and calls at least 98% of the scaled, non-zero gradients a bug.
"""

import argparse
import statistics
import sys
import time
import warnings
from collections import defaultdict

import torch
from scoring.op_choice import add_options, choose_ops, names
from scoring.op_samples import samples
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import closecall

MIN_RIGHT = 0.98
FACTOR = 1.01
MAX_INPUTS = 100_000


class ScaleDerivative(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        """Nothing is saved."""

    @staticmethod
    def backward(ctx, grad):
        return FACTOR * grad

    @staticmethod
    def jvp(ctx, tangent):
        return FACTOR * tangent


def as_function(sample):
    """The sample as a function of the tensors that require grad, and those tensors."""
    leaves, structure = tree_flatten((sample.args, sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if getattr(leaf, "requires_grad", False)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], structure)
        output = sample.defined_part(sample.op.gradcheck_wrapper(sample.op.op, *args, **kwargs))
        found = (y for y in tree_leaves(output) if isinstance(y, torch.Tensor))
        return tuple(y.to_dense() for y in found if y.is_floating_point() or y.is_complex())

    return function, tuple(leaves[i] for i in places)


def scaled(function):
    return lambda *tensors: tuple(map(ScaleDerivative.apply, function(*tensors)))


def torch_passes(function, args):
    try:
        return torch.autograd.gradcheck(function, args, fast_mode=True, check_undefined_grad=False)
    except Exception:  # noqa: BLE001 - any failure leaves the sample out
        return False


def has_nonzero_gradient(function, args):
    outputs = [y for y in function(*args) if y.requires_grad]
    seeds = [torch.randn_like(y) for y in outputs]
    grads = torch.autograd.grad(outputs, args, seeds, allow_unused=True) if outputs else ()
    return any(grad is not None and grad.to_dense().any() for grad in grads)


def ask(function, args, modes):
    try:
        return closecall.judge_gradients(function, args, modes=modes)
    except closecall.InputError as error:
        return closecall.Verdict(kind="refused", summary=str(error))
    except Exception as error:  # noqa: BLE001 - a crash is an answer, and is scored
        return closecall.Verdict(kind="exception", summary=repr(error)[:200])


def ask_all(ops, options):
    """The answers for the samples that count, for the others, and for the scaled ones."""
    counted, others, faulty = [], [], []
    dtype, modes = getattr(torch, options.dtype), options.modes
    asks_torch = dtype == torch.float64 and modes == ["reverse"]
    for op in (op for op in ops if op.supports_autograd):
        if options.verbose:
            print(f"{time.process_time():.0f} s", op.full_name, file=sys.stderr, flush=True)
        if dtype not in op.supported_backward_dtypes("cpu"):
            continue
        for sample in samples(op, dtype, options.samples, options.seed, requires_grad=True):
            function, args = as_function(sample)
            if sum(arg.numel() for arg in args) > MAX_INPUTS:
                continue
            verdict = ask(function, args, modes)
            counts = torch_passes(function, args) if asks_torch else verdict.kind != "refused"
            (counted if counts else others).append((sample, verdict))
            if counts and not options.no_faults and has_nonzero_gradient(function, args):
                faulty.append((sample, ask(scaled(function), args, modes)))
    return counted, [pair for pair in others if pair[1].kind != "refused"], faulty


def print_groups(title, answers, wanted):
    groups = defaultdict(list)
    for sample, verdict in answers:
        if verdict.kind != wanted:
            groups[sample.op.full_name, verdict.kind, verdict.cause].append((sample, verdict))
    print(f"\n{title}, not {wanted}: {sum(map(len, groups.values()))} of {len(answers)}")
    for (op, kind, cause), group in groups.items():
        sample, verdict = group[0]
        print(
            f"  {op}: {len(group)} {kind}, {cause or '-'}; sample {sample.index}:", verdict.summary
        )


def rate(answers, kind):
    right = sum(verdict.kind == kind for _, verdict in answers)
    share = right / len(answers) if answers else 1.0
    return share, f"{right}/{len(answers)} ({share:.1%})"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_options(parser)
    parser.add_argument("--modes", type=names, default=["reverse"], metavar="A,B")
    dtypes = "float64", "complex128", "float32", "float16", "bfloat16"
    parser.add_argument("--dtype", choices=dtypes, default="float64")
    parser.add_argument("--no-faults", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)  # so that outputs do not depend on the number of cores
    ops = choose_ops(options.ops, options.shard)
    warnings.simplefilter("ignore")  # many samples exercise deprecated forms
    start = time.perf_counter()
    counted, others, faulty = ask_all(ops, options)
    print_groups("samples that count", counted, "rounding")
    print_groups("samples that gradcheck fails", others, "rounding")
    print_groups("scaled gradients", faulty, "bug")
    resolutions = [verdict.resolution for _, verdict in counted if verdict and verdict.resolution]
    median = statistics.median(resolutions or [0])
    print(f"\nmedian resolution {median:.2g}; {time.perf_counter() - start:.0f} s")
    crashes = sum(verdict.kind in ("exception", "refused") for _, verdict in counted + faulty)
    (passes, passed), (catches, caught) = rate(counted, "rounding"), rate(faulty, "bug")
    is_met = bool(counted) and not crashes and min(passes, catches) >= MIN_RIGHT
    figures = f"exceptions {crashes}, rounding {passed}, scaled called bug {caught}"
    print(f"closecall: {figures}: {'PASS' if is_met else 'FAIL'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
