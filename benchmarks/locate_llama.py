"""Llama in the style of gpt-fast, for benchmarks/locate_ports.py, which plants faults in its text.

Beside that of transformers it has other names, fused weights, rotary features in adjacent pairs
from a stored table, and a cache of fixed length.
"""

import torch
import torch.nn.functional as F
from torch import nn

LENGTH = 16


class RMSNorm(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.eps, self.weight = config.rms_norm_eps, nn.Parameter(torch.ones(config.hidden_size))

    def forward(self, x):
        wide = x.float()
        squares = (wide * wide).mean(-1, keepdim=True)
        normed = wide * torch.rsqrt(squares + self.eps)
        return normed.type_as(x) * self.weight


def rotate(x, turns):
    pairs = x.float().unflatten(-1, (-1, 2))
    a, b = pairs[..., 0], pairs[..., 1]
    cos, sin = turns[:, None, :, 0], turns[:, None, :, 1]
    real = a * cos - b * sin
    imaginary = b * cos + a * sin
    return torch.stack([real, imaginary], -1).flatten(3).type_as(x)


class Cache(nn.Module):
    def __init__(self, heads, size):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, heads, LENGTH, size), persistent=False)
        self.register_buffer("values", torch.zeros(1, heads, LENGTH, size), persistent=False)

    def update(self, positions, k, v):
        self.keys[:, :, positions] = k
        self.values[:, :, positions] = v
        return self.keys, self.values


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.size, self.groups = (
            config.head_dim,
            config.num_attention_heads // config.num_key_value_heads,
        )
        self.widths = [config.hidden_size, *[config.hidden_size // self.groups] * 2]
        self.wqkv = nn.Linear(config.hidden_size, sum(self.widths), bias=False)
        self.wo = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.cache = Cache(config.num_key_value_heads, self.size)

    def forward(self, x, turns, mask, positions):
        q, k, v = self.wqkv(x).split(self.widths, -1)
        q, k, v = (each.unflatten(-1, (-1, self.size)) for each in (q, k, v))
        q, k = rotate(q, turns), rotate(k, turns)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        k, v = self.cache.update(positions, k, v)
        k, v = (each.repeat_interleave(self.groups, 1) for each in (k, v))
        scores = q.float() @ k.float().mT
        scores = scores * self.size**-0.5
        scores = scores.masked_fill(~mask, -torch.inf)
        weights = scores.softmax(-1).type_as(v)
        heads = weights @ v
        return self.wo(heads.transpose(1, 2).reshape(x.shape))


class FeedForward(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.w13 = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.w2 = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x):
        gate, up = self.w13(x).chunk(2, -1)
        gate = F.silu(gate)
        return self.w2(gate * up)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attention, self.feed_forward = Attention(config), FeedForward(config)
        self.ffn_norm, self.attention_norm = RMSNorm(config), RMSNorm(config)

    def forward(self, x, positions, turns, mask):
        h = x + self.attention(self.attention_norm(x), turns, mask, positions)
        return h + self.feed_forward(self.ffn_norm(h))


class Transformer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config)
        self.output = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        base, size = config.rope_parameters["rope_theta"], config.head_dim
        angles = torch.arange(LENGTH)[:, None] * base ** -(torch.arange(0, size, 2) / size)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()], -1), False)
        self.register_buffer("causal", torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(), False)

    def forward(self, tokens, positions):
        turns = self.turns[positions]
        mask = self.causal[positions]
        x = self.tok_embeddings(tokens)
        for block in self.blocks:
            x = block(x, positions, turns, mask)
        return self.output(self.norm(x))


def prompt(model, tokens):
    return model(tokens, torch.arange(tokens.shape[1]))


def decode(model, tokens):
    """The last three tokens go in one at a time."""
    start = tokens.shape[1] - 3
    logits = [prompt(model, tokens[:, :start])]
    for at in range(start, tokens.shape[1]):
        position = torch.tensor([at])
        logits.append(model(tokens[:, at : at + 1], position))
    return torch.cat(logits, 1)


def converted(original):
    config, theirs = original.config, original.model

    def in_pairs(weight):
        return weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)

    state = {
        "tok_embeddings.weight": theirs.embed_tokens.weight,
        "norm.weight": theirs.norm.weight,
        "output.weight": original.lm_head.weight,
    }
    for index, layer in enumerate(theirs.layers):
        attention, mlp = layer.self_attn, layer.mlp
        q, k = in_pairs(attention.q_proj.weight), in_pairs(attention.k_proj.weight)
        weights = {
            "attention.wqkv": torch.cat([q, k, attention.v_proj.weight]),
            "attention.wo": attention.o_proj.weight,
            "feed_forward.w13": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
            "feed_forward.w2": mlp.down_proj.weight,
            "attention_norm": layer.input_layernorm.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
        }
        state |= {f"blocks.{index}.{name}.weight": each for name, each in weights.items()}
    model = Transformer(config).to(original.dtype)
    model.load_state_dict(state)
    return model.eval()
