"""Shows a numerical failure, with only torch and safetensors: python repro.py

The exit status is 1 if the stored output is wrong. To try a fix, give its output to show().
"""

# closecall: bug, tail (firm)
#   The error is confined to rows 6..7, the last 2.
#   where:     output 'y' [6..7, 0..7]
#   error:     15 of 64 elements wrong; 49% of the result's norm; 152 times what rounding may give
#     (RMS)
#   worst:     0 at [6, 3], where -1.706 was expected
#   contract:  default
#   device:    cpu

from pathlib import Path

import torch
from safetensors.torch import load_file

aten = torch.ops.aten
LIMIT = 5.42  # an element is wrong beyond this many sigma, the RMS error that rounding may give
PACKED = {  # dtypes that are stored as pairs or as bits
    "inputs": {"scales": torch.float8_e4m3fnuz, "z": torch.complex64},
    "observed": {"output_rest_0": torch.complex64},
    "expected": {"output_rest_0": torch.complex64},
    "exact": {"output_rest_0": torch.complex128},
}


def program(x, first, scales, z, nothing, fc_weight, fc_bias, bfloat16=torch.bfloat16):
    # model.py:11
    add = aten.add.Tensor(x, first)
    # module fc, model.py:11
    t = aten.t.default(fc_weight)
    addmm = aten.addmm.default(fc_bias, add, t)
    # model.py:11
    to_copy = aten._to_copy.default(scales, dtype=bfloat16)
    mul = aten.mul.Tensor(addmm, to_copy)
    # model.py:12
    clone = aten.clone.default(z)
    mul_1 = aten.mul.Tensor(clone, 3)
    add_1 = aten.add.Tensor(nothing, 1)
    return {"output_y": mul, "output_rest_0": mul_1, "output_rest_1": add_1}


def inputs(device):
    saved = load("inputs", device)
    return [
        saved["x_memory"].as_strided([8, 4], [1, 8]),  # bfloat16 [8, 4]
        saved["x_memory"].as_strided([4], [8]),  # bfloat16 [4]
        saved["scales"],  # float8_e4m3fnuz [8]
        saved["z"].as_strided([2], [1]).conj(),  # complex64 [2]
        saved["nothing"],  # int64 [0, 3]
        saved["fc_weight"],  # bfloat16 [8, 4]
        saved["fc_bias"],  # bfloat16 [8]
    ]


def load(name, device="cpu"):
    tensors = load_file(Path(__file__).with_name(f"{name}.safetensors"))
    for key, dtype in PACKED.get(name, {}).items():
        bits = tensors[key].clone()  # a file does not align them
        tensors[key] = torch.view_as_complex(bits) if dtype.is_complex else bits.view(dtype)
    return {key: tensor.to(device, copy=True) for key, tensor in tensors.items()}


def wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def exact_result():
    """The same program in float64 on the CPU."""
    given = [wide(x) if x.is_floating_point() or x.is_complex() else x for x in inputs("cpu")]
    torch.set_default_dtype(torch.float64)
    exact = program(*given, bfloat16=torch.float64)
    torch.set_default_dtype(torch.float32)
    return exact


def show(title, outputs, exact):
    """Print how far the outputs are from the exact result, and return whether they are wrong."""
    print(f"{title}:")
    sigma, failed = load("sigma"), outputs.keys() != exact.keys()
    if failed:
        print(f"  has {list(outputs)}, where {list(exact)} is due")
    for name in filter(outputs.__contains__, exact):
        got, due = outputs[name].cpu(), exact[name]
        if got.shape != due.shape:
            print(f"  {name}: has the shape {list(got.shape)}, where {list(due.shape)} is due")
            failed = True
            continue
        error = (wide(got) - wide(due)).abs()
        same = (got == due.to(got.dtype)) | (wide(got).isnan() & wide(due).isnan())
        wrong = ~same & ~(error < LIMIT * sigma[name])
        norm = wide(due).nan_to_num(0, 0, 0).norm()
        size = float(error.where(wrong | error.isfinite(), 0).norm() / (norm or 1))
        print(f"  {name}: {int(wrong.sum())} of {got.numel()} wrong; relative error {size:.2g}")
        if wrong.any():
            worst = (error / sigma[name]).nan_to_num(torch.inf).where(wrong, -1).argmax()
            at = tuple(map(int, torch.unravel_index(worst, got.shape)))
            print(f"    worst: {got[at].item()} at {list(at)}, where {due[at].item()} is due")
            failed = True
    return failed


if __name__ == "__main__":
    exact = exact_result()
    show("the reference's own output", load("expected"), exact)
    failed = show("the stored output under test", load("observed"), exact)
    raise SystemExit(int(failed))
