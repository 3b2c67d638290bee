"""Does a tolerance that was derived from one seed hold on others, and is it tight?

    python benchmarks/tolerances.py [--seeds N] [--first SEED] [--judge] [NAME ...]

Each case is two correct implementations. The plugin's tolerance, from the first seed on which they
fail `assert_close` (or else differ), is tried on N other seeds with one thread and with two. Slack
is the most that it allows any element, over the largest difference seen in all those runs; "used"
is the largest share of its own allowance that any element took. The first three cases must never
fail, and have a slack of 10 at most; the others are for information.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import closecall

MAX_SLACK = 10
TEST = """
import torch, tolerances

def test_case():
    actual, expected, _ = tolerances.results(tolerances.CASES[{name!r}], {seed})
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
"""


def batch_norm_gradient(x, grad, layout=torch.contiguous_format):
    norm = torch.nn.BatchNorm3d(8)
    norm(x.contiguous(memory_format=layout)).backward(grad.contiguous(memory_format=layout))
    return norm.weight.grad


def split_product(a, b):
    return sum(x @ y for x, y in zip(a.chunk(7, 1), b.chunk(7, 0), strict=True))


def gradients_of(attention):
    def gradients(q, k, v, grad):
        inputs = [each.detach().requires_grad_() for each in (q, k, v)]
        return torch.stack(torch.autograd.grad(attention(*inputs), inputs, grad))

    return gradients


def eager_attention(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def by_steps(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def normal(*shapes, dtype=torch.float32):
    return lambda: tuple(torch.randn(shape).to(dtype) for shape in shapes)


# The kernel, the reference, and what makes their arguments.
CASES = {
    "batchnorm": (
        lambda x, grad: batch_norm_gradient(x, grad, torch.channels_last_3d),
        batch_norm_gradient,
        normal(*[(4, 8, 2, 10, 10)] * 2, dtype=torch.float16),
    ),
    "long matmul": (split_product, torch.mm, normal((32, 16384), (16384, 32))),
    "attention gradients": (
        gradients_of(F.scaled_dot_product_attention),
        gradients_of(eager_attention),
        normal(*[(1, 2, 64, 32)] * 4, dtype=torch.bfloat16),
    ),
    "bfloat16 matmul": (
        lambda a, b: split_product(a.float(), b.float()).bfloat16(),
        torch.mm,
        normal((32, 1024), (1024, 32), dtype=torch.bfloat16),
    ),
    "float16 layer norm": (
        lambda x: F.layer_norm(x, (256,)),
        by_steps,
        normal((16, 256), dtype=torch.float16),
    ),
    "softmax": (
        lambda x: (4 * x).log_softmax(-1).exp(),
        lambda x: (4 * x).softmax(-1),
        normal((8, 500)),
    ),
    "one sum": (lambda x: x.view(50, -1).sum(0).sum(), torch.sum, normal((20000,))),
    "cumsum": (
        lambda x: torch.from_numpy(x.numpy().cumsum(-1)),
        lambda x: x.cumsum(-1),
        normal((4, 5000)),
    ),
    "exp(5x), 8 elements": (lambda x: x.exp() ** 5, lambda x: (5 * x).exp(), normal((8,))),
    "8x8 inverse": (lambda a: a.mT.inverse().mT, torch.inverse, normal((8, 8))),
}
REQUIRED = list(CASES)[:3]


def results(case, seed):
    kernel, reference, make_arguments = case
    torch.manual_seed(seed)
    args = make_arguments()
    return kernel(*args), reference(*args), args


def failing_seed(case, first):
    for seed in range(first, first + 100):
        try:
            torch.testing.assert_close(*results(case, seed)[:2])
        except AssertionError:
            return seed
    return next(
        seed for seed in itertools.count(first) if not torch.equal(*results(case, seed)[:2])
    )


def from_the_judge(name, seed):
    actual, _, args = results(CASES[name], seed)
    return closecall.judge(actual, CASES[name][1], args).tolerance


def from_the_plugin(name, seed):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_case.py").write_text(TEST.format(name=name, seed=seed))
        subprocess.run(
            [sys.executable, "-m", "pytest", "--closecall-json=report.json"],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"},
            capture_output=True,
            check=False,
        )
        (failure,) = json.loads(Path(folder, "report.json").read_text())["failures"]
    return closecall.Tolerance(**failure["tolerance"])


def measure(case, tolerance, seeds):
    failures, largest, allowed, used = 0, 0.0, 0.0, 0.0
    for threads in (1, 2):
        torch.set_num_threads(threads)
        for seed in range(10**6, 10**6 + seeds):
            actual, expected = (each.double() for each in results(case, seed)[:2])
            bound, difference = tolerance.atol + tolerance.rtol * expected.abs(), actual - expected
            failures += not (difference.abs() <= bound).all()
            largest = max(largest, difference.abs().max().item())
            allowed = max(allowed, bound.max().item())
            used = max(used, (difference.abs() / bound).nan_to_num().max().item())
    return failures, allowed / largest, used


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=list(CASES), metavar="NAME")
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--judge", action="store_true", help="use Verdict.tolerance")
    options = parser.parse_args()
    holds = True
    for name in options.names:
        torch.set_num_threads(1)
        derive = from_the_judge if options.judge else from_the_plugin
        tolerance = derive(name, failing_seed(CASES[name], options.first))
        failures, slack, used = measure(CASES[name], tolerance, options.seeds)
        print(
            f"{name:22}rtol={tolerance.rtol:<9.2g}atol={tolerance.atol:<9.2g}"
            f"failed {failures}/{2 * options.seeds}, slack {slack:.1f}, used {used:.0%}",
            flush=True,
        )
        holds &= name not in REQUIRED or (not failures and slack <= MAX_SLACK)
    print("tolerances:", "PASS" if holds else "FAIL")
    return not holds


if __name__ == "__main__":
    sys.exit(main())
