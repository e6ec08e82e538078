"""Each kind of block on a small product, whether or not the rule would pick it there."""

import dataclasses
import functools
import random

import pytest
import torch
from reference import (
    FORMATS,
    FP8_BLOCK,
    W4A8_TOLERANCE,
    any_weight,
    assert_accurate,
    dense,
    error,
    product,
    w4a8_operands,
)

from fp4kit import kernels
from fp4kit.kernels import packing
from fp4kit.kernels.cuda import backend
from fp4kit.kernels.cuda.kernel import Config
from fp4kit.kernels.linear import fp8_linear

ROWS, COLUMNS = 301, 2144  # 19 tiles and 34 pieces, the last of each partly empty
# Tokens, tiles, slices of K, blocks of a cluster, stages. Short rings wrap around often.
MMA = [(4, 1, 8, 1, 2), (8, 3, 8, 2, 2), (16, 7, 8, 1, 2), (32, 2, 8, 4, 2), (32, 4, 4, 1, 2)]
# The same, and pieces.
WGMMA = [
    (8, 4, 1, 1, 3, 4),
    (16, 4, 2, 2, 3, 2),
    (32, 4, 1, 8, 2, 4),
    (48, 8, 1, 3, 3, 2),
    (96, 12, 1, 4, 3, 2),
    (128, 16, 1, 2, 3, 1),
    (256, 8, 1, 1, 3, 1),
]
TILED = [(16, 4, 2, 1, 3, 2), (48, 8, 2, 1, 4, 1), (96, 12, 1, 1, 3, 1), (128, 8, 1, 1, 3, 1)]
WIDE = [
    Config(kernel, *sizes[:5], 0, 1, sizes[5])
    for kernel, kinds in (("wgmma_gemm", WGMMA), ("tiled_gemm", TILED))
    for sizes in kinds
]
CONFIGS = [Config("mma_gemm", *sizes, 0, 1) for sizes in MMA] + WIDE
each = functools.partial(pytest.mark.parametrize, "config", ids=lambda c: f"{c.kernel}-{c.tokens}")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.sanitize,
    pytest.mark.parametrize("format", [*FORMATS, *FP8_BLOCK]),
]


def assert_right(config, format, monkeypatch, columns=COLUMNS, token_blocks=1):
    hopper = backend.CudaBackend("hopper", use_wgmma=config.is_wgmma or config.split_k > 1)
    if obstacle := hopper.obstacle(torch.device("cuda")):
        pytest.skip(obstacle)
    config = dataclasses.replace(config, row_blocks=-(-ROWS // (16 * config.tiles)))
    monkeypatch.setitem(packing.BACKENDS, "hopper", hopper)
    monkeypatch.setattr(backend, "choose_config", lambda *_, **__: config)
    monkeypatch.setattr(backend, "prefers_cublas", lambda *_: False)

    weight, bias = any_weight(format, ROWS, columns), torch.randn(ROWS).bfloat16()
    x = torch.randn(token_blocks * config.tokens + 3, columns).bfloat16()
    operands = (x.cuda(), kernels.pack(weight.to("cuda")), bias.cuda())
    if config.fp8_input:
        wanted = product(*w4a8_operands(x, weight), bias)
        assert error(fp8_linear(*operands), wanted) < W4A8_TOLERANCE
    else:
        assert_accurate(kernels.linear(*operands), product(x, dense(weight), bias))


@each(CONFIGS)
def test_a_block_of_this_kind_is_right(config, format, monkeypatch):
    in_flight = 1 if format in ("nvfp4", "mxfp8") else config.stages
    pace = {"in_flight": in_flight, "lead": 1, "prefetched": 99 if in_flight == 1 else 3}
    assert_right(dataclasses.replace(config, **pace), format, monkeypatch)


@pytest.mark.parametrize("kind", [WGMMA[1], WGMMA[3], WGMMA[5]], ids=str)
def test_a_clusters_ring_is_right_wherever_it_starts(kind, format, monkeypatch):
    """Rings longer and shorter than the work, and than the inbox that overlays them."""
    draw, (tokens, tiles, slices, split, _, pieces) = random.Random(format), kind
    for _ in range(12):
        stages, work = draw.randint(2, 6), draw.randint(split, 7 * split)
        sizes = (tokens, tiles, slices, split, stages, 0, 1, pieces, draw.randint(1, stages))
        assert_right(Config("wgmma_gemm", *sizes), format, monkeypatch, 64 * slices * pieces * work)


@each([WIDE[0], WIDE[4], WIDE[6], WIDE[8], WIDE[10]])
def test_stream_k_is_right_wherever_its_shares_end(config, format, monkeypatch):
    """More blocks than jobs and fewer, one band and two, and rings longer than a share."""
    draw = random.Random(format)
    for blocks in (2, 5, 7, 23, 60):
        plan = {"stream_k": blocks, "shares_jobs": blocks != 5, "in_flight": draw.randint(1, 3)}
        streamed = dataclasses.replace(config, split_k=1, **plan)
        columns = 32 * draw.randint(1, 40 * config.stage_pieces)
        assert_right(streamed, format, monkeypatch, columns, draw.choice([0, 1, 8]))


@each([WIDE[1], WIDE[3], WIDE[4], WIDE[6]])
def test_a_pair_that_shares_its_tokens_is_right(config, format, monkeypatch):
    """Odd numbers of row blocks too, with and without a split K or Stream-K."""
    draw, pair = random.Random(format), dataclasses.replace(config, split_k=1, multicast=2)
    plans = [{}, {"split_k": 2}]
    if config.k_slices == 1:
        plans += [{"stream_k": blocks, "shares_jobs": blocks != 2} for blocks in (2, 3, 11)]
    for plan in plans:
        varied = dataclasses.replace(pair, **plan, in_flight=draw.randint(1, 3), lead=1)
        columns = 64 * config.stage_pieces * draw.randint(2, 14) - 32
        assert_right(varied, format, monkeypatch, columns, draw.choice([0, 1, 3]))


@pytest.mark.parametrize(("tokens", "tiles"), [(24, 16), (104, 12), (232, 8)])
def test_a_block_with_an_odd_number_of_eight_tokens_is_right(tokens, tiles, format, monkeypatch):
    config = Config("wgmma_gemm", tokens, tiles, 1, 1, 3, 0, 1, 2 if tiles > 8 else 1)
    for plan in ({"split_k": 4}, {"stream_k": 3, "shares_jobs": True, "multicast": 2}):
        assert_right(dataclasses.replace(config, **plan), format, monkeypatch)


@each([WIDE[3], dataclasses.replace(WIDE[4], tokens=104), WIDE[5], WIDE[6], WIDE[7], WIDE[10]])
def test_a_block_of_w4a8_is_right(config, format, monkeypatch):
    if format not in FORMATS or torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP4 weights and FP8 tensor cores")
    config = dataclasses.replace(config, pieces=2, fp8_input=True)
    assert_right(config, format, monkeypatch, COLUMNS - 64)  # an odd number of pieces
    if config.is_wgmma:
        assert_right(dataclasses.replace(config, split_k=1, multicast=2), format, monkeypatch)
    streamed = dataclasses.replace(config, split_k=1, stream_k=4, shares_jobs=True)
    if not config.is_wgmma or config.k_slices == 1:
        assert_right(streamed, format, monkeypatch, token_blocks=2)


@pytest.mark.parametrize("rows", [ROWS, 1024])
@pytest.mark.cublas
def test_the_way_through_cublas_is_right(format, rows, monkeypatch):
    from fp4kit.kernels.cuda import cublas  # needs cuda-bindings

    monkeypatch.setitem(packing.BACKENDS, "hopper", backend.CudaBackend("hopper", False))
    monkeypatch.setattr(backend, "prefers_cublas", lambda *_: format != "block-fp8")
    monkeypatch.setattr(cublas, "_CHUNK_BYTES", 2**20)
    weight, bias = any_weight(format, rows, COLUMNS), torch.randn(rows).half()
    x = torch.randn(300, COLUMNS).half()
    y = kernels.linear(x.cuda(), kernels.pack(weight.to("cuda")), bias.cuda())
    assert_accurate(y, product(x, dense(weight), bias))


@pytest.mark.filterwarnings("ignore:fp4kit.*slow path")
def test_expansion_is_right(format):
    weight, x = any_weight(format, ROWS, COLUMNS), torch.randn(4, COLUMNS)
    y = kernels.linear(x.cuda(), kernels.pack(weight.to("cuda")))
    assert_accurate(y, product(x, dense(weight)))


@pytest.mark.parametrize("tokens", [1, 70])
def test_experts_are_right(format, tokens):
    weight, x = any_weight(format, 6 * 96, 160), torch.randn(tokens, 160).bfloat16()
    chosen, weights = torch.randint(7, (tokens, 3)), torch.rand(tokens, 3)
    results = []
    for device, dtype in (("cuda", torch.bfloat16), ("cpu", torch.float64)):
        packed = kernels.pack(weight.to(device))
        ordered, routing = kernels.route(x.to(device, dtype), chosen.to(device), packed, 6)
        y = kernels.grouped_linear(ordered, packed, None, routing, kernels.Gate())
        results.append(kernels.combine(y, routing, weights.to(device), packed))
    assert error(*results) < 5e-3
