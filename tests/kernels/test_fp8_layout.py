"""Reads FP8's pieces as dequantize.cuh does, so that a change to either shows without a GPU."""

import numpy as np
import pytest
import torch
from reference import (
    FP8_BLOCK,
    any_weight,
    assert_same_bytes,
    dense_fp8,
    error,
    random_fp8,
    share_scales,
)

from fp4kit.formats import FP8Tensor
from fp4kit.kernels.cuda import fp8_layout, layout

every_format = pytest.mark.parametrize("format", FP8_BLOCK)
half_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
LANE = np.arange(32)


def halves(pairs, dtype):
    """uint32 [...] as 16-bit floats [..., 2]."""
    return torch.from_numpy(np.ascontiguousarray(pairs)[..., None].view(np.int16)).view(dtype)


def scale_pair(pairs, dtype):
    shift, mask, most = (7, 0xFF, 2.0**127) if dtype == torch.bfloat16 else (10, 0x1F, 2.0**15)
    return halves(pairs << shift & (mask << shift) * 0x10001, dtype).clamp(max=most)


def decode_like_a_warp(weight, dtype):
    """What `decode` gives, the significands, the multipliers, and whether the weight fits fp16."""
    data, fits = fp8_layout.shuffle(weight)
    pieces, multipliers = layout.split(data, weight.spec, *weight.shape)
    words = pieces.numpy().view(np.uint32)
    tiles, count, _ = words.shape
    values = torch.empty(tiles, 16, count, 64, dtype=dtype)
    significands = torch.ones(tiles, 16, count)
    rows = LANE // 4 * 2
    if weight.format == "mxfp8":
        powers = [scale_pair(words[..., 256 + LANE // 4] >> shift, dtype) for shift in (0, 8)]
    elif weight.format == "block-fp8":
        bits = [words[..., 256 + LANE // 16 * 2 + odd] for odd in (0, 1)]
        powers = [scale_pair((bits[0] >> 16 | bits[1] & 0xFFFF0000) >> 7, dtype)] * 2
        for odd in (0, 1):
            found = (bits[odd] & 0x807FFFFF | 0x3F800000).view(np.float32)
            significands[:, rows + odd] = torch.from_numpy(found).mT
    else:
        powers = [torch.full((2,), 2.0**120 if dtype == torch.bfloat16 else 1, dtype=dtype)] * 2
    for step, i in np.ndindex(4, 4):
        word = words[..., (step // 2 * 32 + LANE) * 4 + step % 2 * 2 + i // 2]
        a = (word << 4 ^ word >> 4 if i % 2 else word) & 0x87F087F0
        if dtype == torch.float16:
            a = a + (a & 0x07F007F0) * 7
        pair = halves(a, dtype) * powers[step // 2][..., i % 2, None]
        for odd in (0, 1):  # the tensor cores' A operand, as expand.cu stores it
            columns = 16 * step + i // 2 * 8 + LANE % 4 * 2 + odd
            values[:, rows + i % 2, :, columns] = pair[..., odd].permute(2, 0, 1)
    height, correction = weight.shape[0], layout.CORRECTIONS[weight.spec][dtype == torch.float16]
    assert values.isfinite().all()
    if weight.format == "block-fp8":
        assert fp8_layout.significands(pieces)[:, ::64].equal(significands.flatten(0, 1))
    parts = (each.flatten(0, 1)[:height] for each in (values, significands))
    return *parts, multipliers.double() * correction, fits


def assert_exact(weight, dtype):
    values, significands, multipliers, fits = decode_like_a_warp(weight, dtype)
    found = (values.double() * significands[..., None]).flatten(1) * multipliers[:, None]
    assert fits or dtype == torch.bfloat16
    assert found[:, : weight.shape[1]].equal(dense_fp8(weight))
    assert not found[:, weight.shape[1] :].any()


@every_format
@half_types
@pytest.mark.parametrize("shape", [(1, 129), (45, 672), (300, 4096)])
def test_the_kernels_decode_every_weight_exactly(format, dtype, shape):
    assert_exact(any_weight(format, *shape), dtype)


@pytest.mark.parametrize("format", ["mxfp8", "block-fp8"])
@pytest.mark.parametrize(("dtype", "span"), [(torch.bfloat16, 131), (torch.float16, 22)], ids=str)
def test_a_rows_scales_may_lie_this_far_apart_and_no_further(format, dtype, span):
    def weight(span):
        exponents = torch.tensor([150, 150 - span]).repeat(32, 256 // FP8_BLOCK[format])
        scales = exponents.byte() if format == "mxfp8" else 1.3 * 2.0 ** (exponents - 127)
        return FP8Tensor(random_fp8(format, 32, 512).codes, scales)

    assert_exact(weight(span), dtype)
    values, _, _, fits = decode_like_a_warp(weight(span + 1), dtype)
    assert not fits and (values == 0).sum() > (dense_fp8(weight(span + 1)) == 0).sum() * 1.1


@half_types
@pytest.mark.parametrize("format", ["mxfp8", "block-fp8"])
def test_blocks_of_zeros_may_have_any_scale(format, dtype):
    weight, row = any_weight(format, 1020, 384), torch.arange(1020)
    exponents = (row // 8 * 2 + row % 2) % 255
    weight.codes.view(torch.uint8)[:, :128] = 0x80
    weight.scales[:, 0] = exponents if format == "mxfp8" else 2.0 ** (exponents - 127)
    if format == "block-fp8":
        weight.scales[::3, 1] = 0
        weight.scales[::2, 2] *= -1
    share_scales(weight)
    assert_exact(weight, dtype)


@half_types
@pytest.mark.parametrize("live_row", range(8))
def test_a_block_counts_if_any_row_that_shares_its_scale_has_codes_there(
    live_row: int, dtype: torch.dtype
) -> None:
    weight = any_weight("block-fp8", 21, 384)
    weight.codes.view(torch.uint8)[torch.arange(21) % 8 != live_row, :128] = 0
    weight.scales[:, 0] = 64 * weight.scales.max()
    assert_exact(weight, dtype)


def test_sums_that_change_units_at_every_piece_stay_as_accurate_as_float32():
    weight, x = any_weight("block-fp8", 64, 28672), torch.randn(448, 64).bfloat16()
    values, significands, multipliers, _ = decode_like_a_warp(weight, torch.bfloat16)
    sums, units = torch.zeros(64), torch.ones(64)
    for piece, following in enumerate(significands.T):
        sums = sums * (units / following) + values[:, piece].float() @ x[piece].float()
        units = following
    assert error(sums * units * multipliers, dense_fp8(weight) @ x.double().flatten()) < 2e-6


@every_format
@pytest.mark.parametrize("shape", [(1, 129), (16, 256), (301, 672), (700, 4096)])
def test_unshuffle_undoes_shuffle_for_any_finite_bytes(format, shape, any_device):
    weight = random_fp8(format, *shape)
    weight.codes.view(torch.uint8)[::5, :128] = 0
    weight.scales.view(torch.uint8).random_(255)
    if format != "mxfp8":
        weight.scales.nan_to_num_(0, 0, 0)
    share_scales(weight)
    data, _ = fp8_layout.shuffle(weight.to(any_device))
    assert_same_bytes(fp8_layout.unshuffle(data, weight.spec, *shape), weight)
