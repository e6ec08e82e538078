"""Dense 16-bit products on a CPU without instructions for them."""

import pytest
import torch
from reference import error
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode

from fp4kit.kernels.cpu import widening

pytestmark = pytest.mark.usefixtures("slow_bfloat16")
CPU = torch.device("cpu")


class Products(TorchDispatchMode):
    """Notes the dtype of each matrix product that runs."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if "mm" in operator.__name__ or "mv" in operator.__name__:
            self.dtypes.add(result.dtype)
        return result


def conv1d(x, weight, bias):
    return torch.addmm(bias, x.flatten(0, -2), weight.T).view(*x.shape[:-1], -1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("function", "has_bias"), [(linear, False), (linear, True), (conv1d, True)]
)
def test_a_product_and_its_gradient_run_in_float32(function, has_bias, dtype, monkeypatch):
    monkeypatch.setattr(widening, "_TILE_WEIGHTS", 1)  # three tiles, the last one short
    x, weight, bias, gradient = (
        torch.randn(shape).to(dtype) for shape in ((2, 8, 40), (150, 40), (150,), (2, 8, 150))
    )
    with Products() as products:
        with widening.widened_products(CPU, dtype):
            y = function(x.requires_grad_(), weight, bias if has_bias else None)
        y.backward(gradient)
    assert products.dtypes == {torch.float32} and y.dtype == dtype
    one_rounding = torch.finfo(dtype).eps / 2
    assert error(y, x.double() @ weight.double().T + has_bias * bias.double()) < one_rounding
    assert error(x.grad, gradient.double() @ weight.double()) < one_rounding


def test_all_else_is_left_to_torch(monkeypatch):
    x, weight = torch.randn(2, widening.FEWEST_TOKENS, 16).bfloat16()
    with Products() as products, widening.widened_products(CPU, x.dtype):
        linear(x[1:], weight)
        linear(x, weight[0])
        torch.addmm(x, x, weight)
        torch.addmm(x[0], x, weight, alpha=2)
        with pytest.raises(RuntimeError, match="dtype"):
            linear(x, weight.half())
    monkeypatch.setattr(widening, "multiplies_bfloat16_natively", lambda: True)
    with products, widening.widened_products(CPU, x.dtype):
        linear(x, weight)
    assert products.dtypes == {torch.bfloat16}
