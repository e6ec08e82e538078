"""The kernels for a serving engine's cache, against attention in plain torch."""

import pytest
import torch
from ragged import random_heads
from reference import error

from fp4kit.kernels.step import Pool, attend_pooled, rotate_heads
from fp4kit.runtime.ops import Attend
from fp4kit.runtime.ops.attention import rotated
from fp4kit.runtime.ops.flow import rms_norm

DTYPE = torch.bfloat16
# Query heads, kv heads, head size, tokens in a page, lengths, window, and whether it has norms,
# sinks, a cap, a partial rope and gates. A length of 0 is padding.
CASES = [
    (32, 8, 128, 16, [1, 16, 17, 600, 0], None, False),  # Llama's, at the edges of pages
    (32, 4, 128, 16, [4100], None, False),  # several blocks a head
    (16, 4, 256, 528, [1100, 529], None, True),  # Qwen3.5's, whose pages fit a recurrent state
    (15, 5, 64, 32, [300, 40, 0], 70, False),
    (6, 2, 80, 16, [200, 5], 33, True),
]


def inputs(counts, size, tokens, has_extras, device):
    heads = random_heads(*counts, size, has_extras, DTYPE, device)._replace(is_gated=has_extras)
    width = size * ((1 + has_extras) * counts[0] + 2 * counts[1])
    positions = torch.randint(100, (tokens,), device=device)
    return heads, torch.randn(tokens, width).to(device, DTYPE), positions


def by_head(heads, qkv):
    """Views of the queries, their gates, the keys and the values."""
    queries, *rest = heads.split(qkv)
    queries = queries.unflatten(1, (heads.query_heads, -1)).tensor_split([heads.size], 2)
    return *queries, *(each.unflatten(1, (-1, heads.size)) for each in rest)


def prepared(heads, qkv, positions):
    qkv = qkv.float()
    queries, _, keys, _ = by_head(heads, qkv)
    for x, norm in ((queries, heads.query_norm), (keys, heads.key_norm)):
        x.copy_(rotated(rms_norm(x, norm) if norm else x, heads.rope, positions))
    return qkv


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case)[:30])
@pytest.mark.parametrize("has_tokens_outside", [False, True])
@pytest.mark.sanitize
def test_a_decode_step_reads_and_writes_the_pool(case, has_tokens_outside, cuda):
    *counts, size, page, lengths, window, has_extras = case
    heads, qkv, positions = inputs(counts, size, len(lengths), has_extras, cuda)
    most = -(-max(lengths) // page)
    table = torch.randperm(len(lengths) * most, device=cuda).int().view(-1, most)
    data = qkv.new_full((table.numel(), heads.kv_heads, page, 2 * size), torch.nan)
    if has_tokens_outside:
        data = data.transpose(1, 2).contiguous().transpose(1, 2)
    queries, gates, keys, values = by_head(heads, prepared(heads, qkv, positions))
    wanted, after = torch.zeros_like(queries), data.clone()
    for row, length in enumerate(lengths):
        if not length:
            continue
        indices = torch.arange(max(length - (window or length), 0), length, device=cuda)
        pages, places = table[row, indices // page], indices % page
        seen = torch.randn(len(indices), heads.kv_heads, 2 * size).to(data)
        seen[-1] = torch.cat([keys[row], values[row]], 1)
        data[pages[:-1], :, places[:-1]], after[pages, :, places] = seen[:-1], seen
        seen, in_sight = seen.float().unflatten(2, (2, size)), indices[None] >= 0
        wanted[row] = Attend(heads)._softmax(queries[row, None], seen, in_sight)[0]
    wanted = (wanted * gates.sigmoid() if has_extras else wanted).flatten(1)

    ends = torch.tensor(lengths, device=cuda)
    pool = Pool(data, table, ends.clamp(min=1).int(), ends - 1, window)
    assert pool.suits(heads, DTYPE)
    arrivals = table.new_zeros(len(lengths), heads.query_heads)
    torch.cuda.synchronize()
    found = attend_pooled(heads.split(qkv), heads, positions, pool, arrivals)
    assert max(map(error, found[ends > 0], wanted[ends > 0])) < 1.5e-2
    assert not found[ends == 0].any() and not arrivals.any()
    torch.testing.assert_close(data, after, equal_nan=True, atol=1e-3, rtol=8e-3)


@pytest.mark.parametrize(("size", "has_extras"), [(128, False), (80, True), (256, True)])
@pytest.mark.parametrize("tokens", [1, 3000])
@pytest.mark.sanitize
def test_heads_are_rotated_in_place(size, has_extras, tokens, cuda):
    heads, qkv, positions = inputs((6, 2), size, tokens, has_extras, cuda)
    wanted = prepared(heads, qkv, positions)
    torch.cuda.synchronize()
    rotate_heads(heads.split(qkv), heads, positions)
    torch.testing.assert_close(qkv.float(), wanted, atol=1e-3, rtol=8e-3)


def test_other_pools_are_told_apart():
    heads, numbers = random_heads(4, 2, 32, False, DTYPE, "cpu"), torch.zeros(1, dtype=torch.int32)
    data = torch.empty(3, 2, 32, 64, dtype=DTYPE)
    pool = Pool(data, numbers[None], numbers, numbers.long())
    assert pool.suits(heads, DTYPE)
    halves = (data[:, :1], data[..., :32], data[:, :, :8])
    for other in (data.to(torch.float8_e4m3fn), data.mT.contiguous().mT, *halves):
        assert not pool._replace(data=other).suits(heads, DTYPE)
