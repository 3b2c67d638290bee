"""Let Triton's autotuner time only the configurations that are right.

    TRITON_INTERPRET=1 python examples/autotune.py    # or without it, on a GPU

Split-K changes the order of the sum, which a fixed tolerance takes for a fault. One configuration
here really has one: its tiles do not divide K, and the kernel has no mask.
"""

import time

import torch
import triton
import triton.language as tl

import closecall

M, N, K = 16, 16, 1536
CONFIGS = [
    triton.Config({"BLOCK_K": block, "SPLIT_K": split})
    for block, split in [(64, 1), (128, 4), (256, 2), (256, 4), (512, 3)]
]


@triton.jit
def split_matmul(a, b, out, K: tl.constexpr, BLOCK_K: tl.constexpr, SPLIT_K: tl.constexpr):
    rows, steps = tl.arange(0, 16), tl.arange(0, BLOCK_K)
    total = tl.zeros((16, 16), tl.float32)
    for tile in range(K // (BLOCK_K * SPLIT_K)):
        k = (tile * SPLIT_K + tl.program_id(0)) * BLOCK_K + steps
        left = tl.load(a + rows[:, None] * K + k[None, :])
        right = tl.load(b + k[:, None] * 16 + rows[None, :])
        total += tl.dot(left, right, input_precision="ieee")
    tl.atomic_add(out + rows[:, None] * 16 + rows[None, :], total)


def launch(kernel, a, b, **config):
    out = a.new_zeros(M, N)
    kernel[lambda meta: (meta["SPLIT_K"],)](a, b, out, K, **config)
    return out


def right_configs(configs, arguments, **_):
    a, b = arguments["a"], arguments["b"]
    checker = closecall.Checker(torch.mm, (a, b))
    kept = []
    for config in configs:
        out = launch(split_matmul, a, b, **config.kwargs)
        is_right = checker.accepts(out)
        verdict = "kept" if is_right else checker.judge(out).summary
        print(f"{config.kwargs}: allclose {torch.allclose(out, a @ b)}; {verdict}")
        kept += [config] * is_right
    return kept


def wall_clock(run, quantiles):
    """Triton's own timer needs a GPU."""
    start = time.perf_counter()
    run()
    return [time.perf_counter() - start] * len(quantiles)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tuned = triton.autotune(
        CONFIGS,
        key=["K"],
        reset_to_zero=["out"],
        prune_configs_by={"early_config_prune": right_configs},
        do_bench=wall_clock if device == "cpu" else None,
    )(split_matmul)
    torch.manual_seed(0)
    a, b = torch.randn(M, K, device=device), torch.randn(K, N, device=device)
    print(
        closecall.judge(launch(tuned, a, b), torch.mm, (a, b)).kind,
        "with",
        tuned.best_config.kwargs,
    )


if __name__ == "__main__":
    main()
