"""FP8 weights, on every back end that a device may give them."""

import contextlib
from collections.abc import Callable

import pytest
import torch
from reference import FP8_BLOCK, any_weight, assert_accurate, dense_fp8, product, random_fp8

import fp4kit
from fp4kit import kernels
from fp4kit.formats import BLOCK_FP8, FP8Tensor
from fp4kit.kernels.cuda import fp8_layout
from fp4kit.kernels.plain import PlainBackend
from fp4kit.kernels.triton import layout as triton_layout

every_format = pytest.mark.parametrize("format", FP8_BLOCK)
half_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
allow_float32 = pytest.mark.filterwarnings("ignore:fp4kit.*float32 activations")

Layout = Callable[[FP8Tensor], torch.Tensor]
LAYOUTS: dict[str, Layout] = {
    "cuda": lambda weight: fp8_layout.shuffle(weight)[0],
    "triton": lambda weight: triton_layout.shuffle(weight)[0],
    "cpu": lambda weight: PlainBackend().pack(weight).data,
}
every_layout = pytest.mark.parametrize("shuffle", LAYOUTS.values(), ids=LAYOUTS)


def check(weight, dtype, device, token_counts):
    rows, columns = weight.shape
    packed, matrix = kernels.pack(weight.to(device)), dense_fp8(weight).to(device)
    bias = torch.randn(rows).to(device, dtype)
    for tokens in token_counts:
        x = torch.randn(tokens, columns).to(device, dtype)
        y = kernels.linear(x, packed, bias)
        assert_accurate(y, product(x, matrix, bias))
        assert torch.equal(kernels.linear(x, packed, bias), y)


def read_back(weight, dtype, device, tokens=256):
    """The weights, as the kernels decode them."""
    packed = kernels.pack(weight.to(device))
    identity = torch.eye(weight.shape[1], dtype=dtype, device=device)
    return torch.cat([kernels.linear(x, packed) for x in identity.split(tokens)]).T.cpu().double()


@every_format
@allow_float32
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_products(format, dtype, device):
    # A short last block, an odd number of bytes, and more than one span of scales.
    for shape in ((67, 129), (40, 2304)):
        check(any_weight(format, *shape), dtype, device, (1, 4, 11, 30, 130, 300))


@every_format
@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.bfloat16, (14336, 512)), (torch.float16, (512, 14336))], ids=str
)
def test_real_layers(format, dtype, shape, gpu):
    """Blocks are full of tiles, rings wrap around, and block FP8's sums change units often."""
    check(any_weight(format, *shape), dtype, gpu, (1, 16, 64, 256))


@allow_float32
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [1, 16, 256])
def test_every_code_is_exact(tokens, dtype, device):
    codes = torch.arange(256).where(torch.arange(256) % 128 != 127, 0).byte()
    codes = torch.stack([codes, codes.roll(77)]).view(torch.float8_e4m3fn)
    weight = FP8Tensor(codes, torch.ones(2, 1))
    assert torch.equal(read_back(weight, dtype, device, tokens), dense_fp8(weight))


@pytest.mark.parametrize(
    ("dtype", "least", "most"), [(torch.bfloat16, 70, 190), (torch.float16, 112, 134)], ids=str
)
def test_mxfp8_scales_far_apart_in_a_row_decode_exactly(dtype, least, most, gpu):
    scales = torch.randint(least, most + 1, (64, 8)).byte()
    scales[:, 2], scales[:, 5] = least, most
    weight = FP8Tensor(random_fp8("mxfp8", 64, 256).codes, scales)
    assert torch.equal(read_back(weight, dtype, gpu), dense_fp8(weight))


def test_scales_too_far_apart_for_float16_take_the_exact_path(device):
    scales = torch.tensor([[135, 112]]).repeat(512, 1).byte()
    weight, x = FP8Tensor(random_fp8("mxfp8", 512, 64).codes, scales), torch.randn(4, 64).half()
    x[:, :32] = 0
    notice = pytest.warns(UserWarning, match="MXFP8 scales over 22 binades")
    with notice if device.type == "cuda" else contextlib.nullcontext():
        y = kernels.linear(x.to(device), kernels.pack(weight.to(device)))
    assert_accurate(y, product(x, dense_fp8(weight)))


@half_types
def test_block_scales_may_be_zero_negative_or_anything_over_zeros(dtype, device):
    weight = any_weight("block-fp8", 512, 768)
    weight.codes.view(torch.uint8)[:, 256:512] = 0
    weight.scales[:, 1:5] *= torch.tensor([0, 1e-33, 1e30, -1])
    check(weight, dtype, device, (2, 100))


@every_layout
@pytest.mark.parametrize("shape", [(1024, 512), (576, 7168)], ids=str)
def test_block_fp8_takes_at_most_3_percent_more_than_its_file(
    shuffle: Layout, shape: tuple[int, int]
) -> None:
    """Short rows, where the multipliers weigh most, and DeepSeek's short last block of rows."""
    (rows, columns), weight = shape, random_fp8("block-fp8", *shape)
    size = shuffle(weight).nbytes
    assert size <= 1.03 * (weight.codes.nbytes + weight.scales[::128].nbytes)
    assert size == pytest.approx(rows * (BLOCK_FP8.row_bytes(columns) + 4), 0.008)


@every_layout
@pytest.mark.parametrize(("row", "first"), [(2, 0), (15, 9), (18, 16)])
def test_block_scales_that_rows_do_not_share_are_refused(
    shuffle: Layout, row: int, first: int
) -> None:
    weight = random_fp8("block-fp8", 19, 300)
    weight.scales[row, 2] *= 2
    with pytest.raises(ValueError, match=f"rows {first} and {row} have different scales"):
        shuffle(weight)


def test_block_fp8_that_was_cut_inside_a_run_is_refused(device: torch.device) -> None:
    weight = any_weight("block-fp8", 64, 256)
    check(weight.rows(slice(8, 61)), torch.bfloat16, device, [20])
    with pytest.raises(ValueError, match="at multiples of 8 rows"):
        kernels.pack(weight.rows(slice(4, 64)).to(device))


@every_format
@pytest.mark.filterwarnings("ignore:fp4kit.*slow path")
def test_experts_and_gradients(format, device):
    weight, chosen = random_fp8(format, 3 * 21, 160), torch.randint(3, (9, 1))
    packed, x = kernels.pack(weight.to(device)), torch.randn(9, 160, requires_grad=True)
    ordered, routing = kernels.route(x.to(device), chosen.to(device), packed, 3)
    y = kernels.grouped_linear(ordered, packed, None, routing)
    y = kernels.combine(y, routing, torch.ones(9, 1, device=device), packed)
    matrices = dense_fp8(weight).view(3, 21, 160)[chosen[:, 0]]
    assert_accurate(y, (matrices @ x.double()[..., None])[..., 0])
    assert_accurate(torch.autograd.grad(y.sum(), x)[0], matrices.sum(1))


@pytest.mark.filterwarnings("ignore:fp4kit.*slow path")
@pytest.mark.parametrize("tokens", [1, 30, 300])
def test_an_expert_may_start_at_any_row_of_a_run(tokens: int, device: torch.device) -> None:
    weight, chosen = any_weight("block-fp8", 8 * 21, 300), torch.arange(8).repeat(tokens, 1)
    packed, x = kernels.pack(weight.to(device)), torch.randn(tokens, 300).bfloat16()
    ordered, routing = kernels.route(x.to(device), chosen.to(device), packed, 8)
    y = kernels.grouped_linear(ordered, packed, None, routing)
    assert_accurate(y[routing.positions.long()].flatten(1), product(x, dense_fp8(weight)))


@every_format
def test_unpacking_gives_the_same_bytes(format, device):
    weight = random_fp8(format, 5, 131)
    again = kernels.unpack(kernels.pack(weight.to(device))).to("cpu")
    assert again.format == format and again.scales.equal(weight.scales)
    assert again.codes.view(torch.uint8).equal(weight.codes.view(torch.uint8))
    assert again.dequantize(torch.float64).equal(dense_fp8(weight))


@pytest.mark.parametrize(
    ("format", "part", "value"),
    [
        ("fp8", "codes", 127),
        ("fp8", "codes", 255),
        ("fp8", "scales", torch.inf),
        ("mxfp8", "scales", 255),
    ],
)
def test_nan_and_infinity_are_refused(format, part, value, any_device):
    weight = random_fp8(format, 4, 64)
    (weight.codes.view(torch.uint8) if part == "codes" else weight.scales)[2, -1] = value
    with pytest.raises(ValueError, match="NaN or infinity"):
        kernels.pack(weight.to(any_device))


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
@pytest.mark.parametrize("size", [1e-30, 0.02, 1e30])
def test_quantizing_takes_the_nearest_code_and_never_clips(format, size):
    matrix = size * torch.randn(33, 96) * torch.logspace(-3, 0, 33)[:, None]
    matrix[5] = 0
    weight = fp4kit.quantize_tensor(matrix, format)
    weight.check_finite()
    found, blocks = dense_fp8(weight), weight.scales.shape[1]
    largest = matrix.double().abs().view(33, blocks, -1).amax(-1).repeat_interleave(96 // blocks, 1)
    # Half a step is 2^-4 of a normal code, and 2^-10 of a scale that is at most largest / 224.
    assert ((found - matrix).abs() <= matrix.abs() / 16 + largest / 224 / 1024).all()
