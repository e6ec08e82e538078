import pytest
import torch
from reference import dense, error

from fp4kit import FP4Tensor
from fp4kit.kernels import nvfp4_gemv

pytestmark = pytest.mark.filterwarnings("error:fp4kit")


def operands(rows, columns, batch, b_rows=1):
    """All codes and all finite scales, large ones paired with small, and the product in float64."""
    sizes = torch.randint(127, (batch, 1, columns // 16))
    near = [(sizes + torch.randint(-8, 9, (batch, n, columns // 16))) for n in (rows, b_rows)]
    scales = [
        (each.clamp(0, 126) + 128 * torch.randint_like(each, 2)).byte().view(torch.float8_e4m3fn)
        for each in (near[0], 110 - near[1])
    ]
    codes = [torch.randint(256, (batch, n, columns // 2)).byte() for n in (rows, b_rows)]
    a, b = (
        [dense(FP4Tensor(c, s, 1.0)) for c, s in zip(*pair, strict=True)]
        for pair in zip(codes, scales, strict=True)
    )
    wanted = torch.stack([matrix @ vector[:1].T for matrix, vector in zip(a, b, strict=True)], 2)
    return [each.permute(1, 2, 0) for each in (*codes, *scales)], wanted


SIZES = [(1, 16, 1, 1), (301, 672, 3, 128), (130, 4112, 2, 1), (67, 16384, 1, 1), (514, 7168, 2, 2)]


def check(size, device):
    inputs, wanted = operands(*size)
    c = nvfp4_gemv(*(each.to(device) for each in inputs))
    assert (c.dtype, c.stride()) == (torch.float16, (1, 1, size[0]))
    assert error(c, wanted) < 1e-3


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.sanitize
def test_the_kernel_matches_float64(size, cuda):
    check(size, cuda)


@pytest.mark.parametrize("size", SIZES[:3], ids=str)
def test_a_cpu_matches_float64(size):
    check(size, "cpu")


def test_any_layout_of_the_operands(any_device):
    inputs, wanted = operands(50, 128, 3)
    inputs = [each.to(any_device) for each in inputs]

    def at_an_odd_address(x):
        return (
            x.new_empty(x.numel() + 1)[1:]
            .view(x.shape[2], -1, x.shape[1])
            .permute(1, 2, 0)
            .copy_(x)
        )

    for change in (torch.Tensor.contiguous, at_an_odd_address):
        assert error(nvfp4_gemv(*map(change, inputs)), wanted) < 1e-3
    a, b, a_scales, b_scales = inputs
    packed = (each.view(torch.float4_e2m1fn_x2) for each in (a[::2], b))
    assert error(nvfp4_gemv(*packed, a_scales[::2], b_scales), wanted[::2]) < 1e-3
    assert nvfp4_gemv(a[:0], b, a_scales[:0], b_scales).shape == (0, 1, 3)
    compiled = torch.compile(nvfp4_gemv, fullgraph=True, backend="aot_eager")
    assert error(compiled(*inputs), wanted) < 1e-3


def test_a_nan_scale_spoils_only_its_row(cuda):
    inputs, _ = operands(9, 64, 2)
    inputs[2].view(torch.uint8)[4, 1, 1] = 0xFF
    assert nvfp4_gemv(*(each.to(cuda) for each in inputs)).isnan().nonzero().tolist() == [[4, 0, 1]]


def test_operands_that_do_not_fit_are_refused():
    a, b, a_scales, b_scales = operands(8, 64, 2)[0]
    with pytest.raises(TypeError, match="b must be uint8"):
        nvfp4_gemv(a, b.int(), a_scales, b_scales)
    with pytest.raises(ValueError, match=r"a_scales must be \[8, 4, 2\]"):
        nvfp4_gemv(a, b, a_scales[:4], b_scales)
    with pytest.raises(ValueError, match="a's K and L"):
        nvfp4_gemv(a, b[..., :1], a_scales, b_scales[..., :1])
    with pytest.raises(ValueError, match="at most 65,535"):
        nvfp4_gemv(*(each[..., :1].expand(-1, -1, 2**16) for each in (a, b, a_scales, b_scales)))
