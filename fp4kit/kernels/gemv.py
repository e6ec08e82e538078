"""The batched NVFP4 matrix-vector product, on unshuffled operands."""

import warnings

import torch
from torch import Tensor

from ..formats import numbers, row_chunks
from . import self_check
from .cuda.arguments import pack
from .cuda.compiler import Variant
from .cuda.gpu import Gpu
from .linear import needs_operator
from .packing import cuda_gpu

MAX_BATCH = 2**16 - 1  # a grid's second axis
_CODE_TYPES = (torch.uint8, torch.float4_e2m1fn_x2)


def nvfp4_gemv(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    """c[m, 0, l] = the sum over k of a[m, k, l] * b[0, k, l], each times its block's scale.

    Args:
        a, b: codes, [M, K/2, L] and [R, K/2, L], uint8 or float4_e2m1fn_x2. Only b's row 0 counts.
            With a stride of 1 along K they are read in place.
        a_scales, b_scales: float8_e4m3fn, [M, K/16, L] and [R, K/16, L].

    Returns:
        float16 [M, 1, L], with strides (1, 1, M), summed in float32.
    """
    _check(a, b, a_scales, b_scales)
    operands = [each.view(torch.uint8) for each in (a, b, a_scales, b_scales)]
    return (_operator if needs_operator(a, None) else _run)(*operands)


def _check(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> None:
    for name, codes, scales in (("a", a, a_scales), ("b", b, b_scales)):
        if codes.dtype not in _CODE_TYPES or scales.dtype != torch.float8_e4m3fn:
            raise TypeError(
                f"{name} must be uint8 or float4_e2m1fn_x2 with float8_e4m3fn scales, "
                f"not {codes.dtype} with {scales.dtype}"
            )
        if codes.ndim != 3 or codes.shape[1] % 8 or codes.shape[1:] != a.shape[1:]:
            raise ValueError(
                f"{name} must be [rows, K/2, L], with a's K and L and K a multiple of 16, "
                f"not {list(codes.shape)} beside {list(a.shape)}"
            )
        if scales.shape != (wanted := (len(codes), codes.shape[1] // 8, codes.shape[2])):
            raise ValueError(f"{name}_scales must be {list(wanted)}, not {list(scales.shape)}")
        if not codes.device == scales.device == a.device:
            raise RuntimeError(f"{name} and its scales must be on {a.device}, as a is")
    if len(b) == 0:
        raise ValueError("b has no row")
    if a.shape[2] > MAX_BATCH:
        raise ValueError(f"L may be at most {MAX_BATCH:,}, not {a.shape[2]}")


def _empty_result(a: Tensor, *_: Tensor) -> Tensor:
    rows, _half, batch = a.shape
    return a.new_empty_strided((rows, 1, batch), (1, 1, rows), dtype=torch.float16)


def _run(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    if not a.numel():
        return _empty_result(a).zero_()
    gpu = cuda_gpu(a.device)
    if gpu and self_check.passes("nvfp4_gemv", a.device, _probe):
        return _launch(gpu, a, b[:1], a_scales, b_scales[:1])
    if not a.is_cpu:
        warnings.warn(
            f"fp4kit: nvfp4_gemv takes an exact but slow path on {a.device}", stacklevel=1
        )
    return _in_torch(a, b, a_scales, b_scales)


def _in_torch(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    def dense(codes: Tensor, scales: Tensor) -> Tensor:
        blocks = numbers.decode(codes).unflatten(1, (-1, 16))
        return (blocks * scales.view(torch.float8_e4m3fn).float()[..., None]).flatten(1)

    c = _empty_result(a)
    for index in range(a.shape[2]):
        vector = dense(b[:1, :, index], b_scales[:1, :, index])
        for rows in row_chunks(len(a), 2 * a.shape[1], a.device):
            matrix = dense(a[rows, :, index], a_scales[rows, :, index])
            c[rows, 0, index] = matrix.mul_(vector).sum(1)
    return c


def gemv_variant(arch: str, rows: int, threads: int, teams: int, blocks: int) -> Variant:
    return Variant.of("nvfp4_gemv", arch, rows=rows, threads=threads, teams=teams, blocks=blocks)


def block_size(chunks: int) -> tuple[int, int, int]:
    """A team's rows and threads, and a block's teams, for rows of this many loads.

    With short rows and one team, the GPU could not start blocks as fast as they end.
    """
    return (4, 32, 2) if chunks <= 128 else (2, 32, 1) if chunks <= 256 else (2, 128, 1)


def _launch(gpu: Gpu, *operands: Tensor) -> Tensor:
    from .cuda import driver  # needs cuda-bindings

    (rows, half, batch), c = operands[0].shape, _empty_result(*operands)
    blocks = 1 if half % 16 else 2
    alignments = (8 * blocks, 8 * blocks, blocks, blocks)
    placed = [_readable(each, size) for each, size in zip(operands, alignments, strict=True)]
    fields = {
        name: {"bytes": each, "row_stride": each.stride(0), "batch_stride": each.stride(2)}
        for name, each in zip(("a", "b", "a_scales", "b_scales"), placed, strict=True)
    }
    task = pack("nvfp4_gemv", **fields, c=c, rows=rows, chunks=(chunks := half // (8 * blocks)))
    team_rows, threads, teams = block_size(chunks)
    variant = gemv_variant(gpu.arch, team_rows, threads, teams, blocks)
    grid = (-(-rows // (teams * team_rows)), batch, 1)
    driver.launcher(variant, c.get_device(), grid, teams * threads)([task], gpu.overlaps_launches)
    return c


def _readable(operand: Tensor, alignment: int) -> Tensor:
    """With every row contiguous and aligned."""
    steps = (operand.stride(axis) for axis in (0, 2) if operand.shape[axis] > 1)
    is_aligned = not any(each % alignment for each in (operand.data_ptr(), *steps))
    if is_aligned and operand.stride(1) == 1:
        return operand
    return operand.permute(2, 0, 1).clone(memory_format=torch.contiguous_format).permute(1, 2, 0)


def _probe(device: torch.device) -> float:
    gpu, weight = cuda_gpu(device), self_check.random_weight("nvfp4", 100, 4128)
    assert gpu is not None
    a, scales = weight.codes[..., None], weight.scales.view(torch.uint8)[..., None]
    operands = (a[1:], a[:1], scales[1:], scales[:1])
    found = _launch(gpu, *(each.to(device) for each in operands))
    return self_check.error(found, _in_torch(*operands))


self_check.OPERATORS["nvfp4_gemv"] = _probe
_operator = torch.library.custom_op("fp4kit::nvfp4_gemv", _run, mutates_args=())
_operator.register_fake(_empty_result)
