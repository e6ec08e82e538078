"""Drop-ins for torch's QR, which are fast on batches of float32 matrices on NVIDIA GPUs."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import self_check
from ..cuda.gpu import Gpu
from ..linear import needs_operator
from ..packing import cuda_gpu
from .variants import BLOCK_ROWS

_results: Any = torch.return_types


def geqrf(a: Tensor, *, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """`torch.geqrf`: R on and above the diagonal, the reflectors under it, and their `tau`.

    Wide matrices, other dtypes than float32 and other devices than NVIDIA GPUs go to torch.
    """
    if not _is_ours(a):
        return torch.geqrf(a, out=out)
    result = _geqrf_operator(a) if needs_operator(a, None) else _factor(a, "geqrf")
    if out is not None:
        result = [to.resize_(each.shape).copy_(each) for to, each in zip(out, result, strict=True)]
    return _results.geqrf(result)


def qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """`torch.linalg.qr`, differentiable. It leaves to torch what `geqrf` does, and other modes."""
    if mode != "reduced" or not _is_ours(a):
        return torch.linalg.qr(a, mode)
    return _results.linalg_qr(_qr_operator(a) if needs_operator(a, None) else _factor(a, "qr"))


def _is_ours(a: Tensor) -> bool:
    if not isinstance(a, Tensor) or not a.is_cuda or a.dtype != torch.float32 or a.ndim < 2:
        return False
    if a.shape[-2] < a.shape[-1] or not a.numel() or a.layout != torch.strided:
        return False
    # torch.func and forward-mode derivatives need rules that only torch's own operator has.
    is_transformed = torch._C._are_functorch_transforms_active()
    return not is_transformed and torch.autograd.forward_ad._current_level < 0


def _factor(a: Tensor, name: str) -> tuple[Tensor, Tensor]:
    *batch, rows, columns = a.shape
    gpu = cuda_gpu(device := a.device)
    if obstacle := _obstacle(gpu, device, rows):
        warnings.warn(f"fp4kit.{name} takes torch's slower path, as {obstacle}", stacklevel=3)
        first, second = (torch.geqrf if name == "geqrf" else torch.linalg.qr)(a)
        return first, second
    a, factor = a.resolve_neg() if a.is_neg() else a, _kernel(name)
    if len(batch) == 1:  # each view costs a small batch a twentieth of its time
        return factor(gpu, a)
    first, second = factor(gpu, a.reshape(-1, rows, columns))
    return first.view(*batch, *first.shape[1:]), second.view(*batch, *second.shape[1:])


@functools.cache
def _kernel(name: str) -> Callable[[Gpu | None, Tensor], tuple[Tensor, Tensor]]:
    from . import kernels  # needs cuda-bindings, which a CPU build of torch lacks

    return getattr(kernels, name)


def _probe(device: torch.device) -> float:
    a, gpu = torch.randn(2, 1100, 70, generator=torch.Generator().manual_seed(0)), cuda_gpu(device)
    small = a[:, :90, :20]
    found = (*_kernel("qr")(gpu, a.to(device)), *_kernel("geqrf")(gpu, small.to(device)))
    wanted = (*torch.linalg.qr(a.double()), *torch.geqrf(small.double()))
    pairs = zip(found, wanted, strict=True)
    return 1e3 * max(self_check.error(*pair) for pair in pairs)  # float32 is that much finer


self_check.OPERATORS["qr"] = _probe


def _obstacle(gpu: Gpu | None, device: torch.device, rows: int) -> str | None:
    if gpu is None or not self_check.passes("qr", device, _probe):
        return "this GPU does not run fp4kit's CUDA kernels"
    most = gpu.sms * BLOCK_ROWS
    return f"this GPU's registers hold at most {most:,} rows" if rows > most else None


@torch.library.custom_op("fp4kit::geqrf", mutates_args=())
def _geqrf_operator(a: Tensor) -> tuple[Tensor, Tensor]:
    return _factor(a, "geqrf")


@torch.library.custom_op("fp4kit::qr", mutates_args=())
def _qr_operator(a: Tensor) -> tuple[Tensor, Tensor]:
    return _factor(a, "qr")


@_geqrf_operator.register_fake
def _(a: Tensor) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.mT.shape).mT, a.new_empty(a.mT.shape[:-1])


@_qr_operator.register_fake
def _(a: Tensor) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.mT.shape).mT, a.new_empty(*a.mT.shape[:-1], a.shape[-1]).mT


def qr_gradient(q: Tensor, r: Tensor, for_q: Tensor, for_r: Tensor) -> Tensor:
    """For A = QR of full rank."""
    with torch.autocast(q.device.type, enabled=False):
        lower = (r @ for_r.mT - for_q.mT @ q).tril()
        right = for_q + q @ (lower + lower.tril(-1).mT)
        return torch.linalg.solve_triangular(r.mT, right, upper=False, left=False)


_qr_operator.register_autograd(
    lambda ctx, *gradients: qr_gradient(*ctx.saved_tensors, *gradients),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*output),
)
