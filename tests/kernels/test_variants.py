"""Each kind of block on a small product, whether or not the rule would pick it there."""

import dataclasses
import random

import pytest
import torch
from reference import FORMATS, FP8_BLOCK, any_weight, assert_accurate, dense, error, product

from fp4kit import kernels
from fp4kit.kernels import packing
from fp4kit.kernels.cuda import backend
from fp4kit.kernels.cuda.kernel import Config

ROWS, COLUMNS = 301, 2144  # 19 tiles and 34 pieces, the last of each partly empty
# Tokens, tiles, slices of K, blocks of a cluster, stages. Short rings wrap around often.
MMA = [(4, 1, 8, 1, 2), (8, 3, 8, 2, 2), (16, 7, 8, 1, 2), (32, 2, 8, 4, 2), (64, 4, 4, 1, 2)]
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
CONFIGS = [Config("mma_gemm", *sizes, 0, 1) for sizes in MMA] + [
    Config("wgmma_gemm", *sizes[:5], 0, 1, sizes[5]) for sizes in WGMMA
]
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.sanitize,
    pytest.mark.parametrize("format", [*FORMATS, *FP8_BLOCK]),
]


def assert_right(config, format, monkeypatch, columns=COLUMNS):
    hopper = backend.CudaBackend("hopper", use_wgmma=config.is_wgmma or config.split_k > 1)
    if obstacle := hopper.obstacle(torch.device("cuda")):
        pytest.skip(obstacle)
    config = dataclasses.replace(config, row_blocks=-(-ROWS // (16 * config.tiles)))
    monkeypatch.setitem(packing.BACKENDS, "hopper", hopper)
    monkeypatch.setattr(backend, "choose_config", lambda *_, **__: config)

    weight, bias = any_weight(format, ROWS, columns), torch.randn(ROWS).bfloat16()
    x = torch.randn(config.tokens + 3, columns).bfloat16()
    y = kernels.linear(x.cuda(), kernels.pack(weight.to("cuda")), bias.cuda())
    assert_accurate(y, product(x, dense(weight), bias))


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: f"{config.kernel}-{config.tokens}")
def test_a_block_of_this_kind_is_right(config, format, monkeypatch):
    in_flight = 1 if format in ("nvfp4", "mxfp8") else config.stages
    assert_right(dataclasses.replace(config, in_flight=in_flight, lead=1), format, monkeypatch)


@pytest.mark.parametrize("kind", [WGMMA[1], WGMMA[3], WGMMA[5]], ids=str)
def test_a_clusters_ring_is_right_wherever_it_starts(kind, format, monkeypatch):
    """Rings longer and shorter than the work, and than the inbox that overlays them."""
    draw, (tokens, tiles, slices, split, _, pieces) = random.Random(format), kind
    for _ in range(12):
        stages, work = draw.randint(2, 6), draw.randint(split, 7 * split)
        sizes = (tokens, tiles, slices, split, stages, 0, 1, pieces, draw.randint(1, stages))
        assert_right(Config("wgmma_gemm", *sizes), format, monkeypatch, 64 * slices * pieces * work)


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
