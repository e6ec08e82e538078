import numpy as np
import pytest
import torch
from reference import BLOCK, FORMATS, assert_same_bytes, block_scales, dense, error, minifloat

from fp4kit import quantize_tensor

pytestmark = pytest.mark.parametrize("format", FORMATS)
GRID = minifloat(np.arange(16), 2, 1)


def block_errors(matrix, scales, format):
    """Each block's squared error when every value takes its nearest code, by brute force."""
    blocks = matrix.double().numpy().reshape(len(matrix), -1, BLOCK[format])
    distance = np.abs(blocks[..., None] - scales[..., None, None] * GRID).min(-1)
    return (distance**2).sum(-1)


@pytest.mark.parametrize("method", ["nearest", "search"])
def test_each_value_takes_its_nearest_code(format, method, any_device):
    matrix = torch.randn(40, 256) * torch.logspace(-3, 0, 40)[:, None]
    weight = quantize_tensor(matrix.to(any_device), format, method)
    assert weight.device.type == any_device.type
    found = (dense(weight) - matrix).square().view(40, -1, BLOCK[format]).sum(-1)
    np.testing.assert_allclose(found, block_errors(matrix, block_scales(weight), format), rtol=1e-4)


def test_nearest_follows_the_standard_scale_rules(format):
    matrix = torch.randn(64, 256)
    weight = quantize_tensor(matrix, format, "nearest")
    largest = matrix.double().abs().view(64, -1, BLOCK[format]).amax(-1).numpy()
    if format == "mxfp4":
        exponent = np.floor(np.log2(largest))
        wanted = 2 ** (exponent - 2 + (largest / 2**exponent >= 1.75))
    else:
        assert weight.global_scale.item() == pytest.approx(largest.max() / (448 * 6))
        options = minifloat(np.arange(127), 4, 3) * weight.global_scale.item()
        wanted = options[np.abs(largest[..., None] / 6 - options).argmin(-1)]
    np.testing.assert_array_equal(block_scales(weight), wanted)


def test_the_search_nearly_matches_trying_every_scale(format):
    matrix = torch.randn(16, 256) * torch.randn(16, 256)
    weight, nearest = quantize_tensor(matrix, format), quantize_tensor(matrix, format, "nearest")
    found = block_errors(matrix, block_scales(weight), format)
    assert (found <= block_errors(matrix, block_scales(nearest), format) * 1.0001).all()
    options = 2.0 ** np.arange(-8, 4)
    if format == "nvfp4":
        options = minifloat(np.arange(1, 127), 4, 3) * weight.global_scale.item()
    best = np.min([block_errors(matrix, np.full(found.shape, s), format) for s in options], 0)
    assert found.sum() < 1.01 * best.sum()


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_any_magnitude_is_as_accurate(format, size, dtype):
    matrix = (torch.randn(32, 128) * size).to(dtype)
    assert error(dense(quantize_tensor(matrix, format)), matrix) < 0.125


def test_zeros_stay_zeros(format):
    assert not quantize_tensor(torch.zeros(3, 64), format).dequantize().any()


def test_chunks_and_strides_change_nothing(format):
    matrix = torch.randn(2048, 600).T
    before = matrix.clone()
    whole = quantize_tensor(matrix, format)
    tail = quantize_tensor(matrix[590:].contiguous(), format, global_scale=whole.global_scale)
    assert_same_bytes(whole.rows(slice(590, None)), tail)
    assert torch.equal(matrix, before)


@pytest.mark.gpu
def test_a_large_weight_needs_little_extra_memory(format):
    matrix = torch.randn(28672, 8192, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    weight = quantize_tensor(matrix, format)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < weight.nbytes


@pytest.mark.parametrize(
    ("value", "name"), [(torch.nan, "NaN"), (torch.inf, "infinity"), (-torch.inf, "infinity")]
)
def test_values_that_are_not_finite_are_refused(format, value, name):
    matrix = torch.randn(4, 64)
    matrix[2, 5] = value
    with pytest.raises(ValueError, match=name):
        quantize_tensor(matrix, format)


def test_bad_arguments_are_refused(format):
    good = torch.randn(4, 64)
    for arguments, message in [
        ((torch.randn(4, 40), format), "K = 40"),
        ((torch.randn(64), format), "matrix"),
        ((good.to("meta"), format), "meta"),
        ((good.int(), format), "int32"),
        ((good, "int4"), "unknown format 'int4'"),
        ((good, format, "best"), "unknown method 'best'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            quantize_tensor(*arguments)
