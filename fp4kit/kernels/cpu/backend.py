"""The back ends that run the C kernel, over the plain back end's layout."""

import functools
import threading

import torch
from torch import Tensor

from ...formats import RUN_ROWS, FP4Tensor, QuantizedTensor, get_format, row_groups
from ..backend import PackedWeight
from ..memory import padded
from ..plain import PlainBackend, offsets
from .library import Kernel, load_kernel, pack_task

FEW_TOKENS = 16  # above this, torch's bf16 matmul over decoded tiles is faster as a rule
_TINY_MX_BYTE = 32
_TILE_BYTES = 1 << 22
_SERIAL_WEIGHTS = 1 << 16  # too few to wake the other threads for
_local = threading.local()


class CpuBackend(PlainBackend):
    device_type = "cpu"

    def __init__(self, instruction_set: str) -> None:
        self.name = instruction_set

    def obstacle(self, device: torch.device) -> str | None:
        kernel = load_kernel(self.name) if device.type == "cpu" else "it needs a CPU"
        return kernel if isinstance(kernel, str) else None

    def holds(self, data: Tensor) -> bool:
        return data.is_cpu

    def pack(self, weight: QuantizedTensor) -> PackedWeight:
        return super().pack(weight)._replace(fits_16_bits=_fits_bfloat16(weight))

    def product(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, rows: slice) -> Tensor:
        if x.dtype is torch.float64:
            return super().product(x, weight, bias, rows)
        if x.dtype is torch.float16:
            return self.product(
                x.float(), weight, None if bias is None else bias.float(), rows
            ).half()
        kernel = load_kernel(self.name)
        assert isinstance(kernel, Kernel)
        count, most = len(x), kernel.most_tokens
        if count > FEW_TOKENS:
            is_exact = x.dtype is torch.bfloat16 and weight.fits_16_bits
            has_pairs = is_exact and _keeps_up_with_torch(self.name)
            prefers_torch = not has_pairs or _is_long_for(weight, rows, count)
            is_direct = is_exact and prefers_torch and _can_multiply_directly(weight, rows)
            if is_direct or (count > most and not has_pairs):
                with torch.autocast("cpu", enabled=False):
                    return _multiply_tiles(kernel, x, weight, bias, rows, is_direct)
        x, y = x.contiguous(), x.new_empty(count, rows.stop - rows.start)
        shift = 0 if bias is None else bias.data_ptr() + rows.start * x.element_size()
        runs = zip(x.split(most), y.split(most), strict=True) if count > most else [(x, y)]
        for tokens, results in runs:
            if kernel.multiply(_task(weight, rows, results, tokens.data_ptr(), shift)):
                raise MemoryError("fp4kit's CPU kernel could not allocate its copy of the input")
        return y


def _fits_bfloat16(weight: QuantizedTensor) -> bool:
    """Whether torch's bf16 matmul can take each code times its scale exactly."""
    if not isinstance(weight, FP4Tensor):
        return False
    # It flushes subnormal numbers, which MXFP4's smallest scales lead to.
    is_tiny = weight.global_scale is None and (small := weight.scales < _TINY_MX_BYTE).any()
    return not (is_tiny and (small & weight.live_blocks()).any())


def _task(weight: PackedWeight, rows: slice, y: Tensor, x: int = 0, bias: int = 0) -> bytes:
    start, columns, format = weight.data.data_ptr(), weight.columns, get_format(weight.format)
    (codes, scales), count = offsets(weight), rows.stop - rows.start
    skipped = rows.start % RUN_ROWS if format.has_float_blocks else 0
    group = row_groups.count(format, rows.start - skipped)
    return pack_task(
        codes=start + codes + rows.start * format.code_bytes(columns),
        scales=start + scales + group * format.blocks(columns) * format.scale_dtype.itemsize,
        multipliers=start + 4 * rows.start,
        x=x,
        bias=bias,
        y=y.data_ptr(),
        tokens=y.shape[0],
        rows=count,
        columns=columns,
        skipped_rows=skipped,
        code_bits=format.code_bits,
        block=format.block_size,
        is_bfloat=y.dtype is torch.bfloat16,
        fits_bfloat=weight.fits_16_bits,
        # All of them or one: OpenMP tears down the threads that a smaller team leaves out.
        threads=torch.get_num_threads() if count * columns > _SERIAL_WEIGHTS else 1,
    )


@functools.cache
def multiplies_bfloat16_natively() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


@functools.cache
def _keeps_up_with_torch(instruction_set: str) -> bool:
    """Whether its panels use the same instruction as torch's bf16 matmul."""
    return instruction_set == "avx512bf16" and not torch.cpu._is_amx_tile_supported()


def _is_long_for(weight: PackedWeight, rows: slice, tokens: int) -> bool:
    """A small weight does not repay the reordering of a long x as well as it does in torch."""
    return tokens > 512 and (rows.stop - rows.start) * weight.columns < 1 << 22


def _in_kernel_order(x: Tensor, lanes: int, code_bits: int) -> Tensor:
    """Its columns padded and ordered as a tile's are. They move four bytes at a time."""
    x = padded(x, x.shape[1], 8 * lanes)
    if code_bits == 8:
        return x
    words = x.view(torch.int32).view(-1, lanes, 2 * x.element_size())
    return words.mT.contiguous().view(len(x), -1).view(x.dtype)


def _scratch(size: int) -> Tensor:
    """Kept for each thread, because fresh pages cost more than decoding into them does."""
    if len(getattr(_local, "scratch", ())) < size:
        _local.scratch = torch.empty(size, dtype=torch.uint8, device="cpu")
    return _local.scratch[:size]


def _multipliers(weight: PackedWeight, rows: slice) -> Tensor:
    return weight.data[: 4 * weight.rows].view(torch.float32)[rows]


def _can_multiply_directly(weight: PackedWeight, rows: slice) -> bool:
    """A bf16 matmul rounds only once if it applies the multiplier itself, and it takes just one."""
    if not multiplies_bfloat16_natively():
        return False
    multipliers = _multipliers(weight, rows)
    return bool((multipliers == multipliers[0]).all())


def _multiply_tiles(
    kernel: Kernel,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    rows: slice,
    is_direct: bool,
) -> Tensor:
    multipliers = _multipliers(weight, rows)
    ordered = _in_kernel_order(
        x if is_direct else x.float(), kernel.lanes, get_format(weight.format).code_bits
    )
    y = x.new_empty(len(x), len(multipliers))
    shift = x.new_zeros(len(multipliers)) if bias is None else bias[rows]
    height = max(64, _TILE_BYTES // ordered[0].nbytes // 64 * 64)
    scratch = _scratch(height * ordered[0].nbytes).view(ordered.dtype).view(height, -1)
    for start in range(0, len(multipliers), height):
        part = slice(start, min(start + height, len(multipliers)))
        tile = scratch[: part.stop - start]
        kernel.expand(_task(weight, slice(rows.start + start, rows.start + part.stop), tile))
        if is_direct:
            y[:, part] = torch.addmm(
                shift[part],
                ordered,
                tile.T,
                alpha=multipliers[0].item(),
                beta=int(bias is not None),
            )
        else:
            torch.addcmul(shift[part], ordered @ tile.T, multipliers[part], out=y[:, part])
    return y
