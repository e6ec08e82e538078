import pytest
import torch

from fp4kit import formats


def aiter_code(n, j, width):
    return n // 16 * 16 * width + j // 16 * 256 + n % 16 * 16 + j % 16


def aiter_scale(n, g, width):
    within = g % 4 * 64 + n % 16 * 4 + g // 4 % 2 * 2 + n // 16 % 2
    return n // 32 * 32 * width + g // 8 * 256 + within


def blocked_scale(r, g, width):
    return (r // 128 * (width // 4) + g // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + g % 4


LAYOUTS = {
    "aiter_codes": (aiter_code, 16, 16),
    "aiter_scales": (aiter_scale, 256, 8),
    "blocked_scales": (blocked_scale, 128, 4),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("shape", [(256, 64), (301, 90), (1, 1)])  # whole tiles, ragged, least
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn])
def test_each_byte_lands_at_its_address_and_comes_back(name, shape, dtype, any_device):
    address, *tile = LAYOUTS[name]
    height, width = (-(-size // step) * step for size, step in zip(shape, tile, strict=True))
    matrix = torch.randint(1, 256, shape[::-1], dtype=torch.uint8).T
    wanted = torch.zeros(height * width, dtype=torch.uint8)
    wanted[address(torch.arange(shape[0])[:, None], torch.arange(shape[1]), width)] = matrix

    shuffled = getattr(formats, f"to_{name}")(matrix.to(any_device).view(dtype))
    assert shuffled.dtype == dtype and shuffled.view(torch.uint8).flatten().cpu().equal(wanted)
    back = getattr(formats, f"from_{name}")(shuffled, shape)
    assert back.dtype == dtype and back.view(torch.uint8).cpu().equal(matrix)


def test_wrong_sizes_and_dtypes_are_refused():
    with pytest.raises(ValueError, match="takes 512 bytes"):
        formats.from_blocked_scales(torch.zeros(500, dtype=torch.uint8), (100, 4))
    with pytest.raises(TypeError, match="one byte each"):
        formats.to_aiter_scales(torch.zeros(4, 4))
