"""The attention kernels against their op's reference."""

import numpy as np
import pytest
import torch
from ragged import batch_for, random_heads, random_latent, random_norm, spoil_and_shuffle
from reference import error

from fp4kit.kernels.step import HEAD_SIZES, SHORT_CACHE
from fp4kit.runtime import Cache
from fp4kit.runtime.cache import Group, Place
from fp4kit.runtime.ops import Attend, AttendLatent, Flow

# Query heads, kv heads, head size, tokens in the cache, new ones, window, and whether it has
# norms, sinks, a cap and a partial rope.
CASES = [
    (4, 2, 16, [0], [1], None, True),  # nothing but the new token
    (6, 2, 80, [16, 63, 64], [1] * 3, None, False),  # edges of tiles and pages, and an empty slot
    (32, 8, 128, [575, 3], [1, 1], None, True),  # the most that one block takes alone
    (32, 8, 128, [4100], [1], None, False),  # several blocks a head
    (20, 1, 64, [9000, 700], [1, 1], None, True),  # several blocks of heads, and many to merge
    (16, 2, 64, [1000, 100], [1, 1], 128, True),
    (2, 2, 256, [2000], [1], 1500, False),
    (8, 8, 32, range(0, 700, 10), [1] * 70, 300, False),  # more blocks than fit at once
    (4, 2, 32, [5, 64], [1, 1], 1, False),
    (32, 8, 128, [0], [300], None, False),
    (4, 4, 16, [0, 0, 7], [64, 0, 65], None, True),
    (15, 5, 64, [1000, 0, 63, 128], [1, 130, 2, 17], None, True),  # a token's rows in two blocks
    (6, 2, 80, [500, 30], [200, 90], 70, True),
    (4, 2, 256, [100], [77], 33, False),
    (72, 1, 32, range(40), [0, 1, 2, 3] * 10, 2, False),  # more sequences than a warp has lanes
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case)[:40])
@pytest.mark.sanitize
def test_the_kernels_match_the_reference(case, cuda):
    check(*case, torch.bfloat16, cuda)


@pytest.mark.parametrize("counts", [[1, 1], [100, 3]])
def test_float16(counts, cuda):
    check(8, 2, 64, [900, 10], counts, None, True, torch.float16, cuda)


@pytest.mark.gpu
@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("has_extras", [False, True])
def test_every_head_size(size, has_extras):
    for counts in ([1, 1], [200, 90]):
        check(6, 2, size, [500, 30], counts, 270, has_extras, torch.bfloat16, torch.device("cuda"))


@pytest.mark.parametrize("counts", [[1, 1, 1], [70, 0, 9]])
@pytest.mark.parametrize("size", [48, 256, 512])
@pytest.mark.parametrize("kind", ["gated", "keys as values", "spanning norms"])
@pytest.mark.sanitize
def test_other_kinds_of_head(kind, size, counts, cuda):
    dtype = torch.bfloat16
    heads, norms = random_heads(8, 2, size, kind != "spanning norms", dtype, cuda), None
    if kind == "gated":
        heads = heads._replace(is_gated=True)
    elif kind == "keys as values":
        heads = heads._replace(keys_as_values=True, value_epsilon=0.5)
    else:
        norms = [random_norm(count * size, dtype, cuda) for count in (8, 2)]
    width = size * (12 + 8 * heads.is_gated - 2 * heads.keys_as_values)
    compare(Attend(heads, 1500, spanning_norms=norms), width, [2000, 0, 63], counts, dtype, cuda)


@pytest.mark.parametrize(
    ("sizes", "pasts", "counts"),
    [
        ((4, 32, 32, 16, 16), [0, 31, 700], [1, 1, 1]),
        ((5, 256, 64, 32, 48), [100, 0], [9, 20]),
        ((20, 512, 192, 64, 256), [3000], [1]),  # GLM-4.7-Flash's, with the keys split
        ((20, 512, 192, 64, 256), range(0, 400, 10), [1] * 40),
        ((128, 512, 128, 64, 128), [200, 5], [1, 1]),  # DeepSeek-V3's
        ((20, 512, 192, 64, 256), [0, 70], [150, 33]),
    ],
    ids=lambda value: str(value)[:24],
)
@pytest.mark.sanitize
@pytest.mark.cublas
def test_latent_attention(sizes, pasts, counts, cuda):
    heads, rank, plain, rotated, _ = sizes
    op = AttendLatent(random_latent(*sizes, torch.bfloat16, cuda))
    compare(op, heads * (plain + rotated) + rank + rotated, pasts, counts, torch.bfloat16, cuda)


@pytest.mark.parametrize(
    ("heads", "pasts", "rows", "window"),
    [
        ((32, 8, 128), [4100], 16, None),
        ((32, 8, 128), [490], 16, None),  # short caches take one launch for any group
        ((15, 5, 64), [0, 127, 300], 8, 40),
        ((16, 2, 256), [250], 11, None),
        ((15, 5, 64), [50], 32, None),  # a tree across a page's edge
        ((15, 5, 64), [0, 127, 300, 9], 4, 40),
        ((8, 2, 512), [700, 64], 8, 100),
        ((64, 64, 16), [90, 1000], 32, 500),  # too many heads to split the keys
        pytest.param((20, 512, 192, 64, 256), [900], 16, None, marks=pytest.mark.cublas),
        ((4, 4, 64), [3000], 16, None),  # these are small enough for one launch
        ((4, 4, 128), [57], 11, 5),  # with spare tokens
        ((6, 3, 80), [0, 1201], 8, 900),
        ((8, 2, 256), [15, 63, 640], 4, None),
    ],
    ids=str,
)
@pytest.mark.sanitize
def test_a_trees_nodes_see_only_their_ancestors(heads, pasts, rows, window, cuda):
    dtype, ancestors = torch.bfloat16, [1]
    for node in range(1, rows):
        ancestors.append(ancestors[torch.randint(node, ())] | 1 << node)
    depths = torch.tensor([each.bit_count() - 1 for each in ancestors])
    starts = (torch.tensor(pasts)[:, None] + depths + 1 - (window or 10**9)).clamp(min=0)
    tree = {"ancestors": torch.tensor(ancestors * len(pasts)), "starts": starts.view(1, -1)}
    if len(heads) == 3:
        op = Attend(random_heads(*heads, True, dtype, cuda), window)
        width = (heads[0] + 2 * heads[1]) * heads[2]
    else:
        op, width = AttendLatent(random_latent(*heads, dtype, cuda)), 20 * 256 + 576
    tree = {name: each.to(cuda) for name, each in tree.items()}
    compare(op, width, pasts, [rows] * len(pasts), dtype, cuda, **tree)


def check(heads, kv_heads, size, pasts, counts, window, has_extras, dtype, device):
    op = Attend(random_heads(heads, kv_heads, size, has_extras, dtype, device), window)
    compare(op, (heads + 2 * kv_heads) * size, pasts, counts, dtype, device)


def compare(op, width, pasts, counts, dtype, device, **tree):
    assert op.obstacle() is None
    heads, window, op.place = op.heads, op.window, Place(0, 1)
    group = Group(heads.kv_heads, heads.size, window, 3, heads.planes)
    cache = Cache([group], len(counts), dtype, device)
    cache.lengths += pasts
    spoil_and_shuffle(cache, cache.lengths + counts)
    for sequence, past in enumerate(pasts):
        indices = np.arange(max(0, past + 1 - (window or past + 1)), past)
        entries = torch.randn(len(indices), heads.kv_heads, heads.planes, heads.size)
        addresses = cache.addresses(0, sequence, indices)
        cache.write(op.place, addresses, indices, entries.to(device, dtype))

    batch = batch_for(cache, counts)._replace(has_short_cache=sum(pasts) <= SHORT_CACHE)
    spare = (0, len(batch.tokens) - sum(counts))
    tree = {name: torch.nn.functional.pad(each, spare) for name, each in tree.items()}
    flow, (slab,) = Flow(batch._replace(**tree), heads.query_heads), cache.slabs(0)
    qkv, before = torch.randn(len(flow.batch.tokens), width).to(device, dtype), slab.clone()

    def run(method):
        flow.x, flow.cache = qkv.clone(), cache
        slab.copy_(before)
        torch.cuda.synchronize()
        method(flow)
        return flow.x, slab.clone()

    wanted, found, again = map(run, (op.reference, op.launch, op.launch))
    worst = max(error(*pair) for pair in zip(found[0], wanted[0][: sum(counts)], strict=False))
    assert worst < (1.5e-2 if dtype == torch.bfloat16 else 2e-3)
    assert not found[0][sum(counts) :].any()
    assert torch.equal(found[0], again[0])
    slack = 2e-2 if op._spanning_norms else 1e-3  # those round once more, before the rope
    torch.testing.assert_close(found[1], wanted[1], equal_nan=True, atol=slack, rtol=8e-3)
