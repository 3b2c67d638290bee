"""However a program is cut, its blocks make up the whole; and a diagnosis needs only an excerpt."""

import pytest
import torch
import torch.nn.functional as F

from closecall import judge
from closecall._analysis.error_model.rules import is_primitive
from closecall._analysis.measure import measurement
from closecall._program import chunks
from closecall._program.capture.isolation import Call
from closecall._program.capture.trace import record
from closecall._program.execute import evaluate
from closecall._program.lower import lower

PROGRAMS = {
    "two long rows": (lambda x: x.exp() + 1, (2, 8192)),
    "square product": (lambda a, b: (a * 2) @ (b * 3), (128, 128), (128, 128)),
    "gate": (lambda x: F.silu(x.chunk(2, -1)[0]) * x.split([40, 64, 24], -1)[1], (256, 128)),
    "select": (lambda x: x[:, 1] * x.unbind(-2)[2], (128, 3, 64)),
    "rotary": (lambda x: torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(1).flip(1), (256, 64)),
    "embedding": (lambda w: F.embedding(torch.arange(512) % 8, w) * 3, (8, 64)),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), (32, 4, 8, 8), (4, 4, 3, 3)),
    "batch norm": (lambda x: F.batch_norm(x, None, None, training=True), (4, 64, 8, 8)),
    "two outputs": (lambda x: (x.exp(), x.sin() + 1), (2, 8192)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_small_blocks_make_up_the_whole(name, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_ELEMENTS", 2**10)
    monkeypatch.setattr(chunks, "_MAX_CHUNK_ELEMENTS", 2**12)
    function, *shapes = PROGRAMS[name]
    trace = record(Call(function, tuple(map(torch.randn, shapes)), {}, 0), set())
    program = lower(trace.program, is_primitive)
    wholes = evaluate(program)
    joined = [torch.zeros_like(each) for each in wholes]
    for chunk in chunks.chunks(program):
        assert max(chunks.sizes(chunk.program)) <= 2**12
        for window, part in zip(chunk.take(joined), evaluate(chunk.program), strict=True):
            window += part
    torch.testing.assert_close(joined, wholes)


def spoilt(y, where, values):
    y = y.clone()
    y[where] = values
    return y


FAULTS = {
    "tile across blocks": lambda y: spoilt(y, (slice(256, 768), slice(64, 128)), 0.5),
    "columns": lambda y: spoilt(y, (slice(None), slice(3, None, 8)), 0.5),
    "two elements": lambda y: spoilt(y, ([5, 900], [7, 3]), 9.0),
    "rows of NaN": lambda y: spoilt(y, slice(600, 700), torch.nan),
    "zeros": torch.zeros_like,
    "small values lost": lambda y: y * (y.abs() > 0.01),
    "sign": torch.neg,
    "transposed": lambda y: y.T,
    "shifted": lambda y: y.roll(300, 0),
    "shuffled": lambda y: y[torch.randperm(len(y))],
    "float16": lambda y: y.half().float(),
    "noise": lambda y: y + torch.randn_like(y) / 10,
}


@pytest.mark.parametrize("name", FAULTS)
def test_an_excerpt_gives_the_verdict_of_the_whole(name, monkeypatch):
    x = torch.randn(1024, 1024)
    actual = FAULTS[name](x.sin())
    whole = judge(actual, torch.sin, x)
    monkeypatch.setattr(measurement, "_MAX_WHOLE", 2**18)
    excerpt = judge(actual, torch.sin, x)
    assert whole.kind in ("bug", "precision-loss")
    assert (excerpt.kind, excerpt.cause, excerpt.where) == (whole.kind, whole.cause, whole.where)
    for figure in ("finding", "mismatched", "total", "max_abs", "amount", "nans"):
        assert excerpt.evidence.get(figure) == whole.evidence.get(figure), figure
    assert excerpt.evidence["relative_error"] == pytest.approx(whole.evidence["relative_error"])


def test_wrong_integers_in_a_large_output():
    x = torch.randint(100, (1200, 1024))
    verdict = judge(spoilt(x * 2, slice(1100, None), -1), lambda x: x * 2, x)
    assert (verdict.cause, verdict.where.ranges) == ("tail", ((1100, 1199), (0, 1023)))
    assert verdict.evidence["mismatched"] == 100 * 1024


def test_a_store_through_float8_is_a_loss_and_rounding_to_whole_numbers_is_not():
    x = torch.randn(64, 64).bfloat16()
    verdict = judge(F.silu(x).to(torch.float8_e4m3fn).bfloat16(), F.silu, x)
    assert (verdict.kind, verdict.cause) == ("precision-loss", "float8_e4m3fn")
    assert judge((x * 2.5).round(), lambda x: x * 2.5, x).kind == "bug"
