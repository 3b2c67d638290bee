import copy

import host_ops
import modeling
import pytest
import torch
import torch.nn.functional as F
from checks import assert_verbose_allclose, relative_error
from torch.testing import assert_close

PROMPT = torch.randint(100, (2, 12), generator=torch.Generator().manual_seed(1))


def attention_ref(q, k, v, mask=None):
    scores = torch.einsum("...qd,...kd->...qk", q, k) / q.shape[-1] ** 0.5
    if mask is not None:
        scores = scores.masked_fill(~mask, float("-inf"))
    return scores.softmax(-1) @ v


@pytest.fixture(scope="module")
def decoder():
    torch.manual_seed(3)
    return modeling.Decoder().eval()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_flash_output(dtype):
    q, k, v = torch.randn(3, 2, 2, 48, 32, dtype=dtype)
    out = host_ops.causal_attention(q, k, v)
    out_ref = attention_ref(q.float(), k.float(), v.float(), torch.ones(48, 48).tril().bool())
    assert (out - out_ref).abs().max().item() <= 1e-4


def test_sliding_window():
    q, k, v = torch.randn(3, 1, 2, 96, 32, dtype=torch.bfloat16)
    distance = torch.arange(96)[:, None] - torch.arange(96)
    want = attention_ref(q, k, v, (distance >= 0) & (distance < 64))
    assert_close(host_ops.window_attention(q, k, v, 64), want, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("whole_pages", [False, True], ids=["masked", "unmasked"])
def test_paged_decode(whole_pages):
    keys, values = torch.randn(2, 20, 16, 32).half()
    table, q = torch.randperm(20)[:12], torch.randn(8, 32).half()
    out = host_ops.paged_decode(q, keys, values, table, 191, whole_pages)
    want = attention_ref(q, keys[table].flatten(0, 1)[:191], values[table].flatten(0, 1)[:191])
    assert_close(out, want, rtol=1e-3, atol=1e-5)


def test_split_kv_unseeded():
    q, (k, v) = torch.randn(4, 8, 64), 3 * torch.randn(2, 4, 256, 64)
    ok = torch.allclose(modeling.split_attention(q, k, v, 4), attention_ref(q, k, v), rtol=1e-6)
    assert ok, "split-KV attention disagrees with the reference"


def test_grouped_query_heads():
    q, (k, v) = torch.randn(1, 8, 16, 32).half(), torch.randn(2, 1, 2, 16, 32).half()
    want = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    assert_verbose_allclose(modeling.grouped_attention(q, k, v), want, 1e-2, 1e-2)


@torch.no_grad()
def test_cache_matches_prefill(decoder):
    assert_close(decoder.decode(PROMPT), decoder(PROMPT), rtol=1e-7, atol=1e-8)


@torch.inference_mode()
def test_ring_cache(decoder):
    assert_close(decoder.decode_ring(PROMPT, slots=11), decoder(PROMPT), rtol=1e-3, atol=1e-3)


def test_compact_cache(decoder):
    compact = modeling.Decoder(cache_dtype=torch.float16).eval()
    compact.load_state_dict(decoder.state_dict())
    with torch.no_grad():
        assert_close({"logits": compact.decode(PROMPT)}, {"logits": decoder(PROMPT)})


def test_bfloat16_checkpoint(decoder):
    narrow = copy.deepcopy(decoder).to(torch.bfloat16)
    with torch.no_grad():
        assert_close(narrow(PROMPT).float(), decoder(PROMPT), rtol=1e-3, atol=1e-3)


def test_decoder_is_causal(decoder):
    assert_close(decoder(PROMPT)[:, :5], decoder(PROMPT[:, :5]))


def test_rotary_table():
    angles = torch.arange(128.0)[:, None] / 10000 ** (torch.arange(0, 64, 2) / 64)
    assert_close(modeling.rotary_table(128, 64), angles.cos(), rtol=1e-4, atol=1e-4)


class TestExperts:
    @pytest.fixture(scope="class")
    @classmethod
    def layer(cls):
        torch.manual_seed(8)
        return modeling.Experts().requires_grad_(False)

    def test_dispatch(self, layer):
        x = 4 * torch.randn(64, 32)
        assert_verbose_allclose(layer(x), layer.dense(x), rtol=1e-6, atol=1e-7)

    def test_capacity(self, layer):
        x = torch.randn(64, 32)
        assert relative_error(layer(x, capacity=32), layer.dense(x)) < 1e-4
