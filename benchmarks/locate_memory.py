"""Peak memory of locate, beyond the two models themselves, as the layers grow in number.

python benchmarks/locate_memory.py
"""

import copy
import subprocess
import sys
import threading

import psutil
import torch
from torch import nn

import closecall

ROWS, WIDTH = 4096, 64  # each activation takes 1 MiB


def measure(layers):
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers))
    )
    actual, x = copy.deepcopy(model), torch.randn(ROWS, WIDTH)
    actual[1][0].register_forward_hook(lambda _, args, y: y * 1.001)
    closecall.locate(actual[:1], model[:1], x[:1])  # for its imports
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    verdict = closecall.locate(actual, model, x)
    done.set()
    print(f"{layers} layers: {(max(sizes) - sizes[0]) / 2**20:.0f} MiB; {verdict.where.module}")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[1]))
    else:
        for layers in (4, 64):
            subprocess.run([sys.executable, __file__, str(layers)], check=True)
