"""A quantized matrix in the standard, row-major bytes that checkpoints hold."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .numbers import MXFP4, NVFP4, decode, decode_scales, get_format


def row_chunks(rows: int, columns: int, device: torch.device, parts: int = 1) -> Iterator[slice]:
    """Runs of rows, in multiples of 16, whose temporaries stay small.

    A CPU is fastest inside its cache, and a GPU with few launches. Work with many temporaries asks
    for `parts` runs at least, so that they stay small beside a small matrix too.
    """
    elements = (
        1 << 19 if device.type == "cpu" else max(1 << 20, min(1 << 22, rows * columns // parts))
    )
    step = max(16, elements // columns // 16 * 16)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


@dataclass(frozen=True, eq=False)
class FP4Tensor:
    """An [N, K] matrix worth code * block scale * global scale.

    Attributes:
        codes: uint8 [N, K/2], the even column in the low nibble.
        scales: float8_e4m3fn [N, K/16] for NVFP4, or uint8 exponents [N, K/32] for MXFP4.
        global_scale: NVFP4's multiplier, kept as a float32 scalar. None stands for 1. Several
            weights stacked into one keep their own, as [N, 1].
    """

    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None = None

    def __post_init__(self) -> None:
        for name, alias in (("codes", torch.float4_e2m1fn_x2), ("scales", torch.float8_e8m0fnu)):
            part = getattr(self, name)
            if not isinstance(part, Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(part).__name__}")
            if part.dtype == alias:
                object.__setattr__(self, name, part.view(torch.uint8))
        self._check_layout()
        if self.format == NVFP4.name:
            given = 1.0 if self.global_scale is None else self.global_scale
            scale = torch.as_tensor(given, dtype=torch.float32, device=self.device).detach()
            if scale.numel() == 1:
                scale = scale.reshape(())
            elif scale.shape != (len(self.codes), 1):
                raise ValueError(f"global_scale must be one number, not {list(scale.shape)}")
            object.__setattr__(self, "global_scale", scale)
        elif self.global_scale is not None:
            raise ValueError("uint8 scales mean MXFP4, which has no global scale")

    def _check_layout(self) -> None:
        codes, scales = self.codes, self.scales
        if codes.dtype != torch.uint8 or codes.ndim != 2 or codes.numel() == 0:
            raise ValueError(
                f"codes must be a non-empty uint8 [N, K/2], not {codes.dtype} {list(codes.shape)}"
            )
        if scales.dtype not in (MXFP4.scale_dtype, NVFP4.scale_dtype):
            raise ValueError(
                f"scales must be float8_e4m3fn (NVFP4) or uint8 (MXFP4), not {scales.dtype}"
            )
        (rows, columns), block = self.shape, self.block_size
        if columns % block:
            raise ValueError(f"K = {columns} is not a multiple of {self.format}'s block of {block}")
        if scales.shape != (rows, columns // block):
            raise ValueError(
                f"a [{rows}, {columns}] {self.format} weight needs scales of shape "
                f"[{rows}, {columns // block}], not {list(scales.shape)}"
            )
        if scales.device != codes.device:
            raise ValueError(f"codes are on {codes.device} but scales on {scales.device}")

    @property
    def format(self) -> str:
        return MXFP4.name if self.scales.dtype == MXFP4.scale_dtype else NVFP4.name

    @property
    def block_size(self) -> int:
        return get_format(self.format).block_size

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.codes.shape[0], 2 * self.codes.shape[1]))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        parts = (self.codes, self.scales, self.global_scale)
        return sum(part.nbytes for part in parts if part is not None)

    def to(self, device: torch.device | str | int) -> "FP4Tensor":
        return FP4Tensor(self.codes.to(device), self.scales.to(device), self.global_scale)

    def rows(self, which: slice) -> "FP4Tensor":
        """A view of some rows."""
        scale = self.global_scale
        scale = scale[which] if scale is not None and scale.ndim else scale
        return FP4Tensor(self.codes[which], self.scales[which], scale)

    def with_one_global_scale(self) -> "FP4Tensor":
        """The same weight, for rows that are known to agree on their global scale."""
        scale = None if self.global_scale is None else self.global_scale.flatten()[0].clone()
        return FP4Tensor(self.codes, self.scales, scale)

    def live_blocks(self) -> Tensor:
        """For each scale, whether any code under it is other than zero."""
        return (self.codes & 0x77).unflatten(1, (-1, self.block_size // 2)).amax(-1) != 0

    def check_finite(self) -> None:
        """Refuse NaN scales. One over a block of zeros is harmless, and writers do leave those."""
        if self.global_scale is not None and not self.global_scale.isfinite().all():
            raise ValueError(f"the global scale is {self.global_scale.sum().item()}")
        scale_bytes = self.scales.view(torch.uint8)
        is_nan = (scale_bytes if self.format == MXFP4.name else scale_bytes | 0x80) == 0xFF
        if is_nan.any() and (spoiled := is_nan & self.live_blocks()).any():
            row, block = spoiled.nonzero()[0].tolist()
            raise ValueError(f"the scale of row {row}, block {block} is NaN over non-zero codes")

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense matrix, computed in float32 (or float64, if asked for) and rounded once."""
        dense = torch.empty(self.shape, dtype=dtype, device=self.device)
        for chunk in row_chunks(self.shape[0], self.shape[1], self.device):
            part = self.rows(chunk)
            scales = decode_scales(part.scales).where(part.live_blocks(), 0.0)
            blocks = decode(part.codes).to(torch.promote_types(dtype, torch.float32))
            blocks.unflatten(1, (-1, self.block_size)).mul_(scales.unsqueeze(-1))
            dense[chunk] = blocks if part.global_scale is None else blocks.mul_(part.global_scale)
        return dense
