"""W4A4 on each GPU back end, and the transform before it."""

import pytest
import torch
from reference import BLOCK, FORMATS, assert_accurate, dense, error, product, random_weight
from rounding import E2M1, as_rounded, rounded

from fp4kit import FP4Tensor, kernels
from fp4kit.kernels.experts import rounded_grouped_linear
from fp4kit.kernels.linear import rounded_linear
from fp4kit.kernels.transform import transform_blocks

pytestmark = pytest.mark.filterwarnings("error:fp4kit")
each_scheme = pytest.mark.parametrize(
    ("format", "scale"), [("mxfp4", None), ("nvfp4", None), ("nvfp4", 2.0**-6)]
)
half_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def awkward(format, columns, dtype, binades):
    """Rows of ties, of zeros, of blocks that saturate or sit on a scale's edge, and of noise."""
    x = torch.randn(24, columns // BLOCK[format], BLOCK[format])
    ties = torch.tensor((E2M1[1:] + E2M1[:-1]) / 2)
    x[:8] = ties[torch.randint(7, x[:8].shape)] * x[:8].sign()
    x[:8, :, 0] = torch.tensor([6, 6, 6, 6.375, 6.96875, 7, 7.96875, 4])[:, None]
    x[8], x[9, ::2] = 0, 0
    x[1:] *= 2.0 ** torch.randint(*binades, x[1:, :, :1].shape)
    x[:3, 0, 0] = 448 * 6  # which makes a token's own global scale 1
    return x.flatten(1).to(dtype)


def scale_on(device, scale):
    return scale and torch.tensor([scale], device=device)


@each_scheme
@half_types
@pytest.mark.parametrize("columns", [96, 2080, 9024])
def test_the_cuda_kernel_rounds_bit_for_bit(format, scale, dtype, columns, cuda):
    for binades in ((-8, 8), (-24, 13) if dtype == torch.float16 else (-133, 100)):
        x = awkward(format, columns, dtype, binades)
        backend = kernels.backend_for(cuda)
        values, multipliers = backend.round_activations(x.to(cuda), format, scale_on(cuda, scale))
        wanted, wanted_multipliers = rounded(x, format, scale)
        assert torch.equal(values.double().cpu(), wanted)
        if multipliers is not None:  # a token of zeros may have any
            assert torch.equal(multipliers.double().cpu()[x.any(1)], wanted_multipliers[x.any(1)])


@each_scheme
def test_an_identity_weight_shows_the_rounded_values(format, scale, gpu):
    eye = torch.eye(256).byte() * 2
    scales = torch.full((256, 256 // BLOCK[format]), 127 if format == "mxfp4" else 0x38).byte()
    scales = scales if format == "mxfp4" else scales.view(torch.float8_e4m3fn)
    weight = kernels.pack(FP4Tensor(eye[:, ::2] | eye[:, 1::2] << 4, scales).to(gpu))
    x = awkward(format, 256, torch.bfloat16, (-8, 8))
    found = rounded_linear(x.to(gpu), weight, None, scale_on(gpu, scale))
    assert torch.equal(found.cpu(), as_rounded(x, format, scale).float().bfloat16())


@pytest.mark.parametrize("format", FORMATS)
def test_the_small_shapes_and_prefill(format, gpu):
    shapes = [
        (4, 2880, 512),
        (16, 2112, 7168),
        (64, 7168, 2048),
        (256, 3072, 1536),
        (700, 4096, 160),
    ]
    for tokens, rows, columns in shapes:
        weight, x = random_weight(format, rows, columns), torch.randn(tokens, columns).bfloat16()
        found = rounded_linear(x.to(gpu), kernels.pack(weight.to(gpu)))
        assert_accurate(found, product(as_rounded(x, format).to(gpu), dense(weight)))


@each_scheme
@pytest.mark.parametrize("tokens", [1, 90])
def test_experts(format, scale, tokens, gpu):
    weight, x = random_weight(format, 4 * 96, 160), torch.randn(tokens, 160).half()
    chosen, packed = torch.rand(tokens, 4).topk(2).indices, kernels.pack(weight.to(gpu))
    scales = [scale and scale * 1.3**expert for expert in range(4)]
    each = [
        product(as_rounded(x, format, s), m)
        for s, m in zip(scales, dense(weight).split(96), strict=True)
    ]
    wanted = torch.stack(each, 1)[torch.arange(tokens)[:, None], chosen]
    ordered, routing = kernels.route(x.to(gpu), chosen.to(gpu), packed, 4)
    y = rounded_grouped_linear(ordered, packed, None, routing, None, scale and torch.tensor(scales))
    assert_accurate(y[routing.positions], wanted)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.sanitize
def test_nan_and_infinity_spoil_only_their_tokens(format, gpu):
    weight = kernels.pack(random_weight(format, 301, 672).to(gpu))
    x = torch.randn(5, 672, device=gpu).bfloat16()
    clean = rounded_linear(x, weight)
    x[1, 7], x[3, 100] = torch.nan, -torch.inf
    found = rounded_linear(x, weight)
    assert found[1::2].isnan().all() and torch.equal(found[::2], clean[::2])


@half_types
@pytest.mark.parametrize("shape", [(16, 16), (128, 128), (36, 32, 32), (48, 24, 24)], ids=str)
@pytest.mark.sanitize
def test_a_transform_of_each_block(shape, dtype, cuda):
    x, matrices = torch.randn(2, 5, 1152, device=cuda).to(dtype), torch.randn(shape, device=cuda)
    blocks = x.double().unflatten(-1, (-1, 1, shape[-1]))
    wanted = (blocks @ matrices.double()).flatten(2) / shape[-1] ** 0.5
    assert error(transform_blocks(x, matrices), wanted) < (
        2e-3 if dtype == torch.bfloat16 else 3e-4
    )
