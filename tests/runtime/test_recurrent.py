"""The recurrent kernels against their op's reference."""

import pytest
import torch
from ragged import batch_for, random_recurrence
from reference import error

from fp4kit.runtime import Cache
from fp4kit.runtime.cache import Group
from fp4kit.runtime.ops import Flow, Recur

# Key heads, value heads for each, key size, value size, and new tokens.
CASES = [
    (16, 2, 128, 128, [1]),  # Qwen3.5's
    (16, 2, 128, 128, [300]),
    (2, 8, 128, 64, [1, 1, 1]),  # with a spare sequence
    (3, 1, 20, 40, [2, 0, 16, 17, 3]),  # fewer tokens than taps, none, and the edge of a chunk
    (1, 3, 256, 8, [33, 1]),
]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("is_delta", [True, False])
@pytest.mark.parametrize("has_past", [True, False])
@pytest.mark.sanitize
def test_the_kernels_match_the_reference(has_past, is_delta, case, cuda):
    *sizes, counts = case
    dtype = torch.bfloat16 if has_past else torch.float16
    rule, width = random_recurrence(is_delta, *sizes, dtype, cuda, taps=4 if has_past else 3)
    op = Recur(rule)
    op.offset = 8
    assert op.obstacle() is None
    cache = Cache([Group(1, 16, None, 1)], len(counts), dtype, cuda, rule.state_size + 8)
    cache.reserve(cache.lengths + counts)
    cache.state = torch.randn(len(counts), cache.state_size, device=cuda) if has_past else None
    flow = Flow(batch_for(cache, counts), 1)
    x = torch.randn(len(flow.batch.tokens), width).to(cuda, dtype)

    def run(method):
        flow.x, flow.cache = x, cache
        cache.next_state.fill_(torch.nan)
        torch.cuda.synchronize()
        method(flow)
        return flow.x, *(each.clone() for each in op.state_in(cache.next_state))

    wanted, found, again = map(run, (op.reference, op.launch, op.launch))
    worst = max(error(*pair) for pair in zip(found[0], wanted[0][: sum(counts)], strict=False))
    assert worst < (6e-3 if has_past else 1e-3)
    assert not found[0][sum(counts) :].any()
    assert error(found[1], wanted[1]) < 1e-5 and torch.equal(found[2], wanted[2])
    assert all(map(torch.equal, found, again))
