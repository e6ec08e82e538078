"""Products of every size, against float64."""

import random

import pytest
import torch
from reference import BLOCK, FORMATS, assert_accurate, dense, make_layer, product, random_weight

pytestmark = pytest.mark.parametrize("format", FORMATS)
half_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def check(format, dtype, device, rows, columns, token_counts):
    weight, bias = random_weight(format, rows, columns), torch.randn(rows).to(dtype)
    layer, matrix = make_layer(weight, device, bias), dense(weight).to(device)
    for tokens in token_counts:
        x = torch.randn(tokens, columns, device=device).to(dtype)
        y = layer(x)
        assert (y.dtype, y.shape) == (dtype, (tokens, rows))
        if tokens:
            assert_accurate(y, product(x, matrix, bias))
            assert torch.equal(layer(x), y)


@half_types
def test_every_token_count(format, dtype, device):
    check(format, dtype, device, 320, 1088, [*range(131), 255, 256, 257, 2048])


@half_types
@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 144), (32, 208), (301, 672), (17, 2880), (50257, 144), (2, 16)]
)
def test_sizes_off_the_tile(format, dtype, device, rows, columns):
    columns += -columns % BLOCK[format]
    check(format, dtype, device, rows, columns, [1, 7, 33, 200, 300])


@pytest.mark.filterwarnings("ignore:fp4kit.*slow path")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_activations_take_an_exact_path(format, dtype, device):
    check(format, dtype, device, 1601, 2912, [1, 40])  # more than one chunk


@pytest.mark.parametrize("seed", range(8))
def test_random_sizes(format, gpu, seed):
    draw = random.Random(f"{format}{seed}")
    rows, columns = draw.randint(1, 9000), draw.randint(1, 4096 // BLOCK[format]) * BLOCK[format]
    tokens = [int(2 ** draw.uniform(0, 11)) for _ in range(6)]
    check(format, draw.choice([torch.bfloat16, torch.float16]), gpu, rows, columns, tokens)


@half_types
@pytest.mark.parametrize(("rows", "columns"), [(4096, 4096), (28672, 1024), (1024, 28672)])
def test_real_layers(format, dtype, gpu, rows, columns):
    """Rings wrap around, and long sums test the accumulators. 2500 tokens make two bands."""
    check(format, dtype, gpu, rows, columns, [1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 2500])
