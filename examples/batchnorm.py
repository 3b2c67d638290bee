"""Two memory layouts give batch norm gradients that differ, but only for some seeds.

Both are PyTorch's real CPU kernels, which add the same numbers in different orders.
"""

import torch
from showing import show_assert_close

import closecall

SEEDS, THREADS = range(200), (1, 2, 4)


def weight_gradient(x, grad, memory_format=torch.contiguous_format):
    norm = torch.nn.BatchNorm3d(8)  # float32 parameters, and a float16 input
    output = norm(x.contiguous(memory_format=memory_format))
    output.backward(grad.contiguous(memory_format=memory_format))
    return norm.weight.grad


def channels_last(x, grad):
    return weight_gradient(x, grad, torch.channels_last_3d)


def inputs(seed):
    torch.manual_seed(seed)
    return tuple(torch.randn(2, 4, 8, 2, 10, 10).half())


def failing_seeds(threads, rtol, atol):
    torch.set_num_threads(threads)
    pairs = ((channels_last(*inputs(seed)), weight_gradient(*inputs(seed))) for seed in SEEDS)
    close = (torch.allclose(*pair, rtol=rtol, atol=atol) for pair in pairs)
    return [seed for seed, is_close in zip(SEEDS, close, strict=True) if not is_close]


# assert_close's defaults for float32
failing = failing_seeds(threads=1, rtol=1.3e-6, atol=1e-5)
args = inputs(failing[0] if failing else 0)
show_assert_close(channels_last(*args), weight_gradient(*args))

# These kernels promise to work in float32, which is what "strict" holds them to.
verdict = closecall.judge(channels_last, weight_gradient, args, precision="strict")
print(verdict)

rtol, atol = verdict.tolerance.rtol, verdict.tolerance.atol
still_failing = sum(len(failing_seeds(threads, rtol, atol)) for threads in THREADS)
print(f"With the default tolerance, {len(failing)} of {len(SEEDS)} seeds fail on one thread.")
print(f"With this one, {still_failing} fail, on {', '.join(map(str, THREADS))} threads together.")
