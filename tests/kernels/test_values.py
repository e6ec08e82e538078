"""Values at the edges of the formats."""

import contextlib

import pytest
import torch
from reference import (
    BLOCK,
    FORMATS,
    assert_accurate,
    assert_same_bytes,
    dense,
    make_layer,
    product,
    random_weight,
)

each_format = pytest.mark.parametrize("format", FORMATS)
half_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
# The latency kernel, the wgmma kernel, and prefill.
each_kernel = pytest.mark.parametrize("tokens", [2, 100, 300])


def read_back(layer, dtype, device):
    """The weights, as the kernels decode them."""
    return layer(torch.eye(layer.in_features, dtype=dtype, device=device)).T.cpu()


@half_types
def test_every_nvfp4_scale_decodes_exactly(dtype, device):
    every_byte = torch.tensor([byte for byte in range(256) if byte % 128 != 127])
    scale_bytes = torch.stack([every_byte.roll(shift) for shift in range(8)], 1)
    weight = random_weight("nvfp4", 254, 128, scale_bytes, global_scale=1.0)
    layer = make_layer(weight, device)
    assert torch.equal(read_back(layer, dtype, device).double(), dense(weight))
    assert_same_bytes(layer.unpack(), weight)


@pytest.mark.parametrize(
    ("dtype", "scale_bytes"),
    [
        (torch.bfloat16, range(70, 190)),
        (torch.bfloat16, range(2)),
        (torch.float16, range(104, 129)),
    ],
)
def test_mxfp4_scales_far_apart_in_a_row_decode_exactly(dtype, scale_bytes, device):
    weight = random_weight("mxfp4", 64, 256, scale_bytes)
    found = read_back(make_layer(weight, device), dtype, device)
    assert torch.equal(found.double(), dense(weight))


@each_kernel
def test_mxfp4_rows_of_any_size_are_each_accurate(tokens, device):
    largest = torch.tensor([0, 1, 2, 67, 97, 127, 157, 187, 240]).repeat_interleave(512)[:, None]
    weight = random_weight("mxfp4", len(largest), 256, (largest - torch.randint(3, (8,))).clamp(0))
    x = torch.randn(tokens, 256, device=device).bfloat16()
    found, wanted = make_layer(weight, device)(x), product(x, dense(weight))
    for ours, theirs in zip(found.split(512, 1), wanted.split(512, 1), strict=True):
        assert_accurate(ours, theirs)


def test_scales_too_far_apart_for_float16_take_the_exact_path(device):
    weight = random_weight("mxfp4", 512, 64, torch.tensor([177, 117]))
    x = torch.randn(4, 64, device=device).half()
    x[:, :32] = 0
    notice = pytest.warns(UserWarning, match="binades")
    with notice if device.type == "cuda" else contextlib.nullcontext():
        assert_accurate(make_layer(weight, device)(x), product(x, dense(weight)))


@each_kernel
def test_large_float16_activations_under_a_small_global_scale(tokens, device):
    weight = random_weight("nvfp4", 512, 1024, range(100, 127), global_scale=1e-4)
    x = (1e3 + 100 * torch.randn(tokens, 1024, device=device)).half()
    assert_accurate(make_layer(weight, device)(x), product(x, dense(weight)))


@half_types
@each_format
def test_zero_codes_are_zero_under_any_scale_byte(format, dtype, device):
    weight = random_weight(format, 256, 128)
    weight.codes[:, : BLOCK[format] // 2] = 0x80
    wanted = dense(weight)
    weight.scales.view(torch.uint8)[:, 0] = torch.arange(256)
    layer = make_layer(weight, device)
    found = read_back(layer, dtype, device)
    assert not found[:, : BLOCK[format]].any()
    assert_accurate(found, wanted)
    assert_same_bytes(layer.unpack(), weight)


@each_format
def test_a_nan_scale_over_other_codes_is_refused(format, device):
    weight = random_weight(format, 8, 128)
    weight.scales.view(torch.uint8)[5, 2] = 0xFF
    with pytest.raises(ValueError, match="row 5, block 2 is NaN"):
        make_layer(weight, device)


def test_a_nan_global_scale_is_refused(device):
    with pytest.raises(ValueError, match="global scale is nan"):
        make_layer(random_weight("nvfp4", 8, 64, global_scale=torch.nan), device)


@each_kernel
@each_format
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_activation_spoils_only_its_token(format, tokens, value, device):
    layer = make_layer(random_weight(format, 301, 672), device)
    x = torch.randn(tokens, 672, device=device).bfloat16()
    clean = layer(x)
    x[1, 0] = value
    spoiled, others = layer(x), torch.arange(tokens) != 1
    assert not spoiled[1].isfinite().any()
    assert torch.equal(spoiled[others], clean[others])


@each_kernel
@each_format
def test_nans_in_free_memory_have_no_effect(format, tokens, gpu):
    weight = random_weight(format, 301, 672)
    x = torch.randn(tokens, 672).bfloat16()
    litter = [torch.full((2**k,), -1, device=gpu) for k in range(6, 22) for _ in range(8)]
    del litter  # every bit set is NaN in every float type, and the allocator hands it out next
    assert_accurate(make_layer(weight, gpu)(x.to(gpu)), product(x, dense(weight)))
