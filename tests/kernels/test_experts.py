"""Routing, the grouped GEMM and the sum, against loops in float64."""

import pytest
import torch
from reference import (
    FORMATS,
    FP8_BLOCK,
    any_weight,
    assert_accurate,
    dense,
    error,
    product,
    random_weight,
)

from fp4kit import kernels

half_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def uniform(tokens, top_k, experts):
    return torch.rand(tokens, experts).topk(top_k).indices


def check(format, dtype, device, experts, rows, columns, routings):
    weight = any_weight(format, experts * rows, columns, global_scale=0.003)
    packed, matrices = kernels.pack(weight.to(device)), dense(weight).view(experts, rows, columns)
    matrices, bias = matrices.to(device), torch.randn(experts, rows, device=device).to(dtype)
    for chosen in routings:
        chosen, x = chosen.to(device), torch.randn(len(chosen), columns, device=device).to(dtype)
        wanted = torch.zeros(*chosen.shape, rows, dtype=torch.float64, device=device)
        for expert in range(experts):
            tokens, slots = (chosen == expert).nonzero().T
            wanted[tokens, slots] = product(x[tokens], matrices[expert], bias[expert])

        ordered, routing = kernels.route(x, chosen, packed, experts)
        y = kernels.grouped_linear(ordered, packed, bias.flatten(), routing)
        assert_accurate(y[routing.positions], wanted)

        gate, up = wanted[..., 0::2].clamp(max=2), wanted[..., 1::2].clamp(-2, 2)
        gated = kernels.grouped_linear(
            ordered, packed, bias.flatten(), routing, kernels.Gate(1.7, 2, 1)
        )
        assert error(gated[routing.positions], (up + 1) * gate / (1 + (-1.7 * gate).exp())) < 8e-3

        for weights in (torch.rand(chosen.shape), torch.rand(chosen.shape).to(dtype)):
            weights = weights.to(device)
            sums = (y[routing.positions].double() * weights[..., None]).sum(1)
            assert_accurate(kernels.combine(y, routing, weights, packed), sums)


@half_types
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("experts", "top_k", "rows", "columns"), [(5, 2, 96, 160), (40, 6, 320, 576)]
)
def test_any_number_of_tokens(format, dtype, experts, top_k, rows, columns, device):
    routings = [uniform(tokens, top_k, experts) for tokens in (1, 2, 7, 33, 130, 700)]
    check(format, dtype, device, experts, rows, columns, routings)


@pytest.mark.filterwarnings("ignore:fp4kit.*slow path")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [8, 40, 200])
def test_experts_that_share_a_tile_of_16_rows(format, rows, device):
    check(format, torch.bfloat16, device, 5, rows, 128, [uniform(n, 2, 5) for n in (1, 70)])


@pytest.mark.parametrize("format", FP8_BLOCK)
@pytest.mark.parametrize(
    ("dtype", "columns"), [(torch.bfloat16, 576), (torch.float16, 163)], ids=str
)
def test_fp8_experts(format, dtype, columns, gpu):
    """FP8's rows need not be whole chunks of 16 bytes."""
    check(format, dtype, gpu, 5, 96, columns, [uniform(tokens, 2, 5) for tokens in (1, 33, 300)])


def test_lopsided_routing(device):
    routings = [
        torch.zeros(300, 1, dtype=torch.long),
        torch.full((9, 3), 7),  # the last expert alone, and one token thrice
        uniform(200, 2, 2) * 5,
        uniform(40, 2, 8).int().T.contiguous().T,
    ]
    check("nvfp4", torch.bfloat16, device, 8, 64, 128, routings)


@pytest.mark.parametrize(
    ("experts", "top_k", "rows", "columns"), [(8, 4, 5760, 2880), (128, 8, 2048, 768)]
)
def test_real_shapes(experts, top_k, rows, columns, gpu):
    routings = [uniform(tokens, top_k, experts) for tokens in (1, 4, 64, 2048)]
    check("mxfp4", torch.bfloat16, gpu, experts, rows // 2, columns, routings)


def test_an_index_past_the_end_is_skipped_and_any_other_stray_one_gives_nan(device):
    packed = kernels.pack(random_weight("nvfp4", 4 * 32, 64).to(device))
    x, weights = (
        torch.randn(1, 64, device=device).bfloat16().repeat(4, 1),
        torch.ones(4, 2, device=device),
    )
    chosen = torch.tensor([[1, 4], [1, 1], [1, 5], [-1, 1]], device=device)
    ordered, routing = kernels.route(x, chosen, packed, 4)
    y = kernels.grouped_linear(ordered, packed, None, routing)
    sums = kernels.combine(y, routing, weights, packed)
    assert torch.equal(2 * sums[0], sums[1]) and sums[0].any()
    assert sums[2:].isnan().all()
