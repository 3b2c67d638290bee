"""Ops that most back ends build on the same kernels, so that one fault shows in them all."""

import re
from functools import lru_cache

# Each is matched against whole words of a name, in lower case with underscores between them.
_FAMILIES = {
    "convolutions": r"conv(olution)?(_?transpose)?(\dd)?",
    "matrix products": (
        r"(add|badd)?b?mm|(add)?mv|addr|r?matmul|gemm|(bi)?linear|einsum|(tensor|v|vec)?dot"
        r"|multi_?head_?attention"
    ),
    "attention": r"attention|attn|sdpa",
    "Fourier transforms": r"i?[rh]?fft[2n]?|i?stft",
    "factorisations": r"cholesky|lu|qr|svd(vals)?|eig(vals)?h?|(tensor)?(solve|inv)|pinv|lstsq",
    "pooling": r"(avg|max|lp)_?(un)?pool(\dd)?",
    "resampling": r"interpolate|upsample|grid_sampler?",
}
_PATTERNS = {
    family: re.compile(rf"(?<![a-z0-9])(?:{words})(?![a-z0-9])")
    for family, words in _FAMILIES.items()
}


@lru_cache(maxsize=4096)
def family_of(op: str) -> str | None:
    name = op.lower()
    if re.search("interpolate|upsample", name):  # whose modes are called linear and bilinear
        return "resampling"
    return next((family for family, words in _PATTERNS.items() if words.search(name)), None)
