import pytest
import torch
from reference import BLOCK, FORMATS
from rounding import rounded

from fp4kit.formats import round_activations

SCHEMES = [("mxfp4", None), ("nvfp4", None), ("nvfp4", 0.0123), ("nvfp4", 2.0**-8)]
TIES = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]


def ours(x, format, scale=None):
    return round_activations(x, format, None if scale is None else torch.tensor(scale).to(x.device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("format", "scale"), SCHEMES)
def test_it_equals_the_reference_bit_for_bit(format, scale, dtype, any_device):
    # Blocks 26 binades apart, so that scales saturate, turn subnormal and vanish.
    sizes = 2.0 ** torch.randint(-16, 10, (3, 50, 12, 1))
    x = (torch.randn(3, 50, 12, 32) * sizes).flatten(-2).to(dtype)
    x[0, 0, :64] = 0
    values, multipliers = ours(x.to(any_device), format, scale)
    wanted_values, wanted_multipliers = rounded(x, format, scale)
    assert values.dtype == torch.bfloat16 and values.double().cpu().equal(wanted_values)
    if format == "mxfp4":
        assert multipliers is None
    else:
        assert multipliers.dtype == torch.float32
        assert multipliers.double().cpu().equal(wanted_multipliers)


def test_every_bfloat16_maximum_gets_its_mx_exponent(any_device):
    largest = torch.arange(0x7F60, dtype=torch.int16).view(torch.bfloat16)  # then 2^128 is nearest
    x = largest[:, None] * torch.linspace(-1, 1, 32).bfloat16()
    assert ours(x.to(any_device), "mxfp4")[0].double().cpu().equal(rounded(x, "mxfp4")[0])


@pytest.mark.parametrize(("format", "scale"), [("mxfp4", None), ("nvfp4", 1.0)])
def test_ties_go_to_the_even_code(format, scale, any_device):
    x = torch.zeros(BLOCK[format], device=any_device)
    x[:15] = torch.tensor([6.0, *TIES, *(-tie for tie in TIES)])
    even = [0.0, 1, 1, 2, 2, 4, 4]
    assert ours(x, format, scale)[0][:15].tolist() == [6, *even, *(-each for each in even)]


def test_large_values_saturate(any_device):
    x = torch.tensor([[6.99] * 32, [7.0] * 32, [-1e6] * 32], device=any_device)
    assert ours(x[:2], "mxfp4")[0][:, 0].tolist() == [6, 8]
    assert ours(x[2], "nvfp4", 1.0)[0].unique().tolist() == [-2688]


@pytest.mark.parametrize(("format", "scale"), SCHEMES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_zeros_stay_zero_and_nan_spoils_only_its_token(format, scale, poison, any_device):
    x = torch.randn(4, 64)
    x[0], x[2, 5] = 0, poison
    values, multipliers = ours(x.to(any_device), format, scale)
    whole = (values.float() if multipliers is None else values * multipliers).cpu()
    assert not whole[0].any() and whole[2, : BLOCK[format]].isnan().all()
    assert values[1::2].double().cpu().equal(rounded(x[1::2], format, scale)[0])


@pytest.mark.parametrize("format", FORMATS)
def test_a_partial_block_is_refused(format):
    with pytest.raises(ValueError, match="whole blocks"):
        round_activations(torch.zeros(2, 40), format)
