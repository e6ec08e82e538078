import dataclasses

import numpy as np
import pytest
import torch
from reference import BLOCK, FORMATS, dense, minifloat, random_weight

from fp4kit import FP4Tensor
from fp4kit.formats import numbers


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_dequantize_matches_the_reference(format, dtype, any_device):
    every_scale = range(127) if format == "nvfp4" else range(253)
    weight = random_weight(format, 301, 2880, every_scale)  # more than one chunk
    found = weight.to(any_device).dequantize(dtype).cpu()
    wanted = dense(weight) if dtype == torch.float64 else dense(weight).float().to(dtype)
    assert torch.equal(found, wanted)


@pytest.mark.parametrize(("format", "nan"), [("nvfp4", 0x7F), ("nvfp4", 0xFF), ("mxfp4", 0xFF)])
def test_a_nan_scale_spoils_only_codes_that_are_not_zero(format, nan):
    weight = random_weight(format, 2, BLOCK[format], torch.tensor(nan))
    weight.codes[0] = 0x80
    found = weight.dequantize()
    assert (found[0] == 0).all()
    assert found[1].isnan().all()


def test_rounding_is_to_nearest_with_ties_to_even():
    grid = minifloat(np.arange(8), 2, 1)
    ties = torch.tensor((grid[1:] + grid[:-1]) / 2, dtype=torch.float32)
    near = [ties.nextafter(torch.tensor(toward)) for toward in (0.0, 9.0)]
    values = torch.cat([ties, *near, torch.rand(1000) * 8, torch.tensor([0, 1e30, torch.inf])])
    distance = np.abs(values.double().clamp(max=7).numpy()[:, None] - grid)
    wanted = torch.tensor(grid[(distance + np.arange(8) % 2 * 1e-12).argmin(1)]).float()
    assert torch.equal(numbers.decode(numbers.encode(values)), wanted)
    assert torch.equal(numbers.decode(numbers.encode(-values)), -wanted)


def test_it_is_a_frozen_description():
    weight = random_weight("nvfp4", 3, 32, global_scale=torch.tensor([2.0], dtype=torch.float64))
    assert (weight.format, weight.shape, weight.nbytes) == ("nvfp4", (3, 32), 48 + 6 + 4)
    assert (weight.global_scale.dtype, weight.global_scale.shape) == (torch.float32, ())
    assert FP4Tensor(weight.codes, weight.scales).global_scale == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        weight.codes = None


def bytes_of(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((bytes_of(2, 16).int(), bytes_of(2, 1)), "codes must be"),
        ((bytes_of(16), bytes_of(1)), "codes must be"),
        ((bytes_of(2, 16), bytes_of(2, 1).float()), "scales must be"),
        ((bytes_of(2, 16), bytes_of(2, 2)), r"scales of shape \[2, 1\]"),
        ((bytes_of(2, 24), bytes_of(2, 1)), "K = 48"),
        ((bytes_of(2, 16), bytes_of(2, 1), 1.0), "no global scale"),
        ((bytes_of(2, 8), bytes_of(2, 1).view(torch.float8_e4m3fn), torch.ones(2)), "one number"),
        ((bytes_of(2, 16), bytes_of(2, 1).to("meta")), "scales on meta"),
    ],
)
def test_parts_that_do_not_fit_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        FP4Tensor(*arguments)
