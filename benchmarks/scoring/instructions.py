"""Matrix instructions by the names that mmasim, a bit-exact simulator, has for them."""

from typing import NamedTuple

import torch

from closecall._analysis.error_model.simulation import simulate
from closecall._core.formats import TF32, format_of
from closecall._core.matrix_units import units_of

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
E4M3, E5M2, FNUZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
_KINDS = {F32: "tf32", F16: "float16", BF16: "bfloat16"}


class Instruction(NamedTuple):
    architecture: str  # as a contract names it
    dtype: torch.dtype
    family: str  # the rest is mmasim's
    chip: str
    name: str

    def __str__(self):
        return f"{self.architecture}-{self.format.name}"

    @property
    def format(self):
        return TF32 if self.dtype == F32 else format_of(self.dtype)

    @property
    def unit(self):
        (unit,) = units_of(self.architecture, _KINDS.get(self.dtype, "float8"))
        return unit

    def __call__(self, a, b, **how):
        """The float32 result, by closecall's simulator."""
        return simulate(self.unit, a.double(), b.double(), self.format, **how).float()

    def with_float16_sum(self, a, b):
        return simulate(self.unit.with_float16_sum(), a.double(), b.double(), self.format).half()

    def by_mmasim(self, a, b, result=F32):
        from mmasim.amd import sim as amd
        from mmasim.nv_ptx import sim as nvidia

        name = self.name.replace("f32", "f16") if result == F16 else self.name
        op = getattr(amd if self.family == "MFMA" else nvidia, self.family)(self.chip, name)
        total = torch.zeros(len(a), b.shape[1], dtype=result)
        for left, right in zip(a.split(op.k, 1), b.split(op.k), strict=True):
            total = op(left, right, total)
        return total


INSTRUCTIONS = [
    Instruction("volta", F16, "MMA", "Volta", "m8n8k4.f32.f16.f16.f32"),
    Instruction("turing", F16, "MMA", "Turing", "m16n8k8.f32.f16.f16.f32"),
    Instruction("ampere", F16, "MMA", "Ampere", "m16n8k16.f32.f16.f16.f32"),
    Instruction("ampere", BF16, "MMA", "Ampere", "m16n8k16.f32.bf16.bf16.f32"),
    Instruction("ampere", F32, "MMA", "Ampere", "m16n8k8.f32.tf32.tf32.f32"),
    Instruction("ada", F16, "MMA", "Ada Lovelace", "m16n8k16.f32.f16.f16.f32"),
    Instruction("ada", E4M3, "MMA", "Ada Lovelace", "m16n8k32.f32.e4m3.e4m3.f32"),
    Instruction("hopper", F16, "WGMMA", "Hopper", "m64n8k16.f32.f16.f16"),
    Instruction("hopper", BF16, "WGMMA", "Hopper", "m64n8k16.f32.bf16.bf16"),
    Instruction("hopper", F32, "WGMMA", "Hopper", "m64n8k8.f32.tf32.tf32"),
    Instruction("hopper", E4M3, "WGMMA", "Hopper", "m64n8k32.f32.e4m3.e4m3"),
    Instruction("hopper", E5M2, "WGMMA", "Hopper", "m64n8k32.f32.e5m2.e5m2"),
    Instruction("blackwell", F16, "TCGen05MMA", "Blackwell", "m64n8k16.kind::f16.f32.f16.f16"),
    Instruction("blackwell", BF16, "TCGen05MMA", "Blackwell", "m64n8k16.kind::f16.f32.bf16.bf16"),
    Instruction("blackwell", F32, "TCGen05MMA", "Blackwell", "m64n8k8.kind::tf32.f32.tf32.tf32"),
    Instruction(
        "blackwell", E4M3, "TCGen05MMA", "Blackwell", "m64n8k32.kind::f8f6f4.f32.e4m3.e4m3"
    ),
    Instruction("cdna2", F16, "MFMA", "CDNA2", "f32_16x16x16f16"),
    Instruction("cdna2", BF16, "MFMA", "CDNA2", "f32_16x16x16bf16_1k"),
    Instruction("cdna3", F16, "MFMA", "CDNA3", "f32_16x16x16_f16"),
    Instruction("cdna3", BF16, "MFMA", "CDNA3", "f32_16x16x16_bf16"),
    Instruction("cdna3", F32, "MFMA", "CDNA3", "f32_16x16x8_xf32"),
    Instruction("cdna3", FNUZ, "MFMA", "CDNA3", "f32_16x16x32_fp8_fp8"),
]
BY_NAME = {str(each): each for each in INSTRUCTIONS}


def operands(kind, dtype, depth, lines=16, seed=0):
    """`tiny` has subnormal operands in float16 and float8, and subnormal products otherwise."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        x = torch.randn(shape, generator=generator)
        if kind == "positive":
            return torch.rand(shape, generator=generator)
        if kind == "wide":
            return x * 2.0 ** torch.randint(-6, 4, shape, generator=generator)
        if kind == "tiny":
            tiny = torch.finfo(dtype).tiny
            return x * (tiny**0.5 * 2 if tiny < 1e-30 else tiny * 4)
        return x.relu() if kind == "relu" else x

    return draw(lines, depth).to(dtype), draw(depth, lines).to(dtype)
