"""For the tests of the runtime: random steps, and feeds for them."""

import numpy as np
import torch

from fp4kit.kernels.step import (
    Attention,
    Columns,
    Latent,
    MixerInputs,
    Norm,
    Part,
    Recurrence,
    Rope,
)
from fp4kit.runtime import Feed, Step
from fp4kit.runtime.batch import Batch, GraphSize
from fp4kit.runtime.ops import AddProjection, Attend, Embed, Head, Linear, Project, Recur

WIDTH = VOCABULARY = 64


def random_norm(size, dtype, device):
    return Norm(torch.rand(size).to(device, dtype), 0.3, 0.5)


def random_heads(heads, kv_heads, size, has_extras, dtype, device):
    norms = [random_norm(size, dtype, device) for _ in range(2)]
    extras = (*norms, (2 + torch.randn(heads)).to(device, dtype), 3.0) if has_extras else ()
    rope = Rope(torch.rand(size // 8 * 3 if has_extras else size // 2).to(device), 1.2)
    return Attention(heads, kv_heads, size, 1.5 * size**-0.5, rope, *extras)


def random_latent(heads, rank, plain, rotated, values, dtype, device):
    to_latent = (torch.randn(heads, rank, plain) * rank**-0.5).to(device, dtype)
    to_values = (torch.randn(heads, values, rank) * rank**-0.5).to(device, dtype)
    rope, norm = Rope(torch.rand(rotated // 2).to(device), 1.2), random_norm(rank, dtype, device)
    return Latent(to_latent, to_values, norm, rope, heads % 2 == 0, 1.5 * (plain + rotated) ** -0.5)


def random_recurrence(is_delta, key_heads, group, key_size, value_size, dtype, device, taps=4):
    """And the width of its input, in which each key head has all its inputs together."""
    sizes = [key_size, key_size, group * value_size, group * value_size, group, group]
    firsts, heads = np.cumsum([0, *sizes]).tolist(), key_heads * group
    inputs = MixerInputs(*(Columns(first, firsts[-1]) for first in firsts[: 5 + is_delta]))
    keys, values = key_heads * key_size, heads * value_size
    rule = Recurrence(
        *(key_heads, heads, key_size, value_size, inputs),
        channels=(0, keys, 2 * keys) if is_delta else (values + keys, values, 0),
        filters=torch.randn(2 * keys + values, taps).to(device, dtype),
        filter_bias=None if is_delta else torch.randn(2 * keys + values).to(device, dtype),
        log_rates=torch.linspace(-4, 1, heads).to(device),
        step_bias=torch.randn(heads).to(device, dtype),
        norm_weight=torch.randn(value_size if is_delta else values).to(device),
        epsilon=0.01,
    )
    if not is_delta:
        rule = rule._replace(skips=torch.randn(heads).to(device), step_limits=(0.2, 1.5))
    return rule, key_heads * firsts[-1]


def random_step(windows, dtype, device, heads=4, kv_heads=2, size=16):
    """Layers of the ops that mix tokens: attention with each window, and both recurrent kinds."""

    def linear(rows, columns):
        weight = (torch.randn(rows, columns) * columns**-0.5).to(device, dtype)
        return Linear(lambda x: x @ weight.T, Part(weight))

    def layer(index, window):
        qkv = [linear(count * size, WIDTH) for count in (heads, kv_heads, kv_heads)]
        return [
            Project(random_norm(WIDTH, dtype, device), *qkv),
            Attend(random_heads(heads, kv_heads, size, index % 2, dtype, device), window),
            AddProjection(linear(WIDTH, heads * size), dtype),
        ]

    def recurrent_layer(is_delta):
        rule, width = random_recurrence(is_delta, 2, 2, 16, 16, dtype, device)
        return [
            Project(random_norm(WIDTH, dtype, device), linear(width, WIDTH)),
            Recur(rule),
            AddProjection(linear(WIDTH, 64), dtype),
        ]

    table = torch.randn(VOCABULARY, WIDTH).to(device, dtype)
    head = Head(random_norm(WIDTH, dtype, device), linear(VOCABULARY, WIDTH))
    layers = [layer(*each) for each in enumerate(windows)]
    layers += map(recurrent_layer, (True, False))
    return Step(Embed(lambda ids: table[ids], dtype), layers, head)


def feed(cache, tokens, counts, first_position=0):
    counts = np.array(counts)
    indices = np.concatenate([n + np.arange(c) for n, c in zip(cache.lengths, counts, strict=True)])
    windows = np.array([[group.window or 2**40] for group in cache.groups])
    starts = (indices - windows + 1).clip(0)
    return Feed(cache, tokens.to(cache.device), counts, indices + first_position, starts)


def batch_for(cache, counts):
    new = feed(cache, torch.zeros(sum(counts)), counts, first_position=90_000)
    size = GraphSize.of(new)
    numbers = torch.from_numpy(size.encode(new)).to(cache.device)
    return Batch.of(size, torch.zeros(size.tokens), numbers)


def spoil_and_shuffle(cache, lengths):
    """Reserves pages that are full of NaN, and lie in no order."""
    cache.reserve(np.array(lengths))
    for group in range(len(cache.groups)):
        table = cache.table[:, group]
        table[table != 0] = np.random.default_rng(0).permutation(table[table != 0])
        for slab in cache.slabs(group):
            slab.fill_(torch.nan)
