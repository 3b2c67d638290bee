"""Builds kernels.c and calls it on the memory of float32 tensors."""

import ctypes
import subprocess
from pathlib import Path

import torch


class Library:
    def __init__(self, folder):
        source, target = Path(__file__).with_name("kernels.c"), folder / "kernels.so"
        subprocess.run(["gcc", "-O1", "-shared", "-fPIC", source, "-o", target, "-lm"], check=True)
        self.handle = ctypes.CDLL(str(target))

    def launch(self, name, tensors, sizes):
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
        getattr(self.handle, name)(*pointers, *map(ctypes.c_long, sizes))

    def run(self, name, *inputs, shape):
        out = torch.empty(shape)
        self.launch(name, [*inputs, out], inputs[0].shape)
        return out
