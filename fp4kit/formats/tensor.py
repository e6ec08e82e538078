"""A quantized matrix in the standard, row-major bytes that checkpoints hold."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .numbers import BLOCK_FP8, FP8, MXFP4, MXFP8, NVFP4, Format, decode, decode_scales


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
class QuantizedTensor(ABC):
    """An [N, K] matrix worth code * block scale * global scale."""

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
        self._check_parts()
        self._check_scales()
        if self.spec.has_global_scale:
            given = 1.0 if self.global_scale is None else self.global_scale
            scale = torch.as_tensor(given, dtype=torch.float32, device=self.device).detach()
            if scale.numel() == 1:
                scale = scale.reshape(())
            elif scale.shape != (len(self.codes), 1):
                raise ValueError(f"global_scale must be one number, not {list(scale.shape)}")
            object.__setattr__(self, "global_scale", scale)
        elif self.global_scale is not None:
            kind = str(self.scales.dtype).removeprefix("torch.")
            raise ValueError(f"{kind} scales mean {self.format.upper()}, which has no global scale")

    @abstractmethod
    def _check_parts(self) -> None:
        """Refuses tensors that make none of the subclass's formats."""

    def _check_scales(self) -> None:
        (rows, columns), scales = self.shape, self.scales
        if scales.shape != (rows, blocks := self.spec.blocks(columns)):
            raise ValueError(
                f"a [{rows}, {columns}] {self.format} weight needs scales of shape "
                f"[{rows}, {blocks}], not {list(scales.shape)}"
            )
        if scales.device != self.device:
            raise ValueError(f"codes are on {self.device} but scales on {scales.device}")

    @property
    @abstractmethod
    def spec(self) -> Format:
        """The format, which the scales tell."""

    @abstractmethod
    def live_blocks(self) -> Tensor:
        """For each scale, whether any code under it is other than zero."""

    @abstractmethod
    def _check_values(self) -> None: ...

    @property
    def format(self) -> str:
        return self.spec.name

    @property
    def block_size(self) -> int:
        return self.spec.block_size or self.shape[1]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.codes.shape[0], self.codes.shape[1] * 8 // self.spec.code_bits))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        parts = (self.codes, self.scales, self.global_scale)
        return sum(part.nbytes for part in parts if part is not None)

    def to(self, device: torch.device | str | int) -> Self:
        return type(self)(self.codes.to(device), self.scales.to(device), self.global_scale)

    def rows(self, which: slice) -> Self:
        """A view of some rows."""
        scale = self.global_scale
        scale = scale[which] if scale is not None and scale.ndim else scale
        return type(self)(self.codes[which], self.scales[which], scale)

    def columns(self, start: int, stop: int) -> Self:
        """A copy of some columns, which must be cut between blocks."""
        spec = self.spec
        codes = self.codes[:, spec.code_bytes(start) : spec.code_bytes(stop)]
        scales = self.scales[:, start // self.block_size : spec.blocks(stop)]
        return type(self)(codes.contiguous(), scales.contiguous(), self.global_scale)

    def with_one_global_scale(self) -> Self:
        """The same weight, for rows that are known to agree on their global scale."""
        scale = None if self.global_scale is None else self.global_scale.flatten()[0].clone()
        return type(self)(self.codes, self.scales, scale)

    def check_finite(self) -> None:
        """Refuse what would decode to NaN or infinity."""
        if self.global_scale is not None and not self.global_scale.isfinite().all():
            raise ValueError(f"the global scale is {self.global_scale.sum().item()}")
        self._check_values()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense matrix, computed in float32 (or float64, if asked for) and rounded once."""
        dense = torch.empty(self.shape, dtype=dtype, device=self.device)
        for chunk in row_chunks(self.shape[0], self.shape[1], self.device):
            part = self.rows(chunk)
            values = decode(part.codes).to(torch.promote_types(dtype, torch.float32))
            dense[chunk] = part._scaled(values)
        return dense

    @abstractmethod
    def _scaled(self, values: Tensor) -> Tensor:
        """The codes' values times their scales, in place."""


class FP4Tensor(QuantizedTensor):
    """An [N, K] matrix worth code * block scale * global scale.

    Attributes:
        codes: uint8 [N, K/2], the even column in the low nibble.
        scales: float8_e4m3fn [N, K/16] for NVFP4, or uint8 exponents [N, K/32] for MXFP4.
        global_scale: NVFP4's multiplier, kept as a float32 scalar. None stands for 1. Several
            weights stacked into one keep their own, as [N, 1].
    """

    @property
    def spec(self) -> Format:
        return MXFP4 if self.scales.dtype == MXFP4.scale_dtype else NVFP4

    def live_blocks(self) -> Tensor:
        return (self.codes & 0x77).unflatten(1, (-1, self.block_size // 2)).amax(-1) != 0

    def _check_parts(self) -> None:
        codes, scales = self.codes, self.scales
        if codes.dtype != torch.uint8 or codes.ndim != 2 or codes.numel() == 0:
            raise ValueError(
                f"codes must be a non-empty uint8 [N, K/2], not {codes.dtype} {list(codes.shape)}"
            )
        if scales.dtype not in (MXFP4.scale_dtype, NVFP4.scale_dtype):
            raise ValueError(
                f"scales must be float8_e4m3fn (NVFP4) or uint8 (MXFP4), not {scales.dtype}"
            )
        if misfit := self.spec.misfit(self.shape[1]):
            raise ValueError(misfit)

    def _check_values(self) -> None:
        """A NaN scale over a block of zeros is harmless, and writers do leave those."""
        scale_bytes = self.scales.view(torch.uint8)
        is_nan = (scale_bytes if self.scales.dtype == torch.uint8 else scale_bytes | 0x80) == 0xFF
        if is_nan.any() and (spoiled := is_nan & self.live_blocks()).any():
            row, block = spoiled.nonzero()[0].tolist()
            raise ValueError(f"the scale of row {row}, block {block} is NaN over non-zero codes")

    def _scaled(self, values: Tensor) -> Tensor:
        scales = decode_scales(self.scales).where(self.live_blocks(), 0.0)
        values.unflatten(1, (-1, self.block_size)).mul_(scales.unsqueeze(-1))
        return values if self.global_scale is None else values.mul_(self.global_scale)


class FP8Tensor(QuantizedTensor):
    """An [N, K] matrix worth code * scale. A row's last block may be short.

    Attributes:
        codes: float8_e4m3fn [N, K].
        scales: float32 [N, 1] or [N, K/128], or uint8 exponents [N, K/32] for MXFP8.
    """

    @property
    def spec(self) -> Format:
        if self.scales.dtype == MXFP8.scale_dtype:
            return MXFP8
        return FP8 if self.scales.shape[1:] == (1,) else BLOCK_FP8

    def live_blocks(self) -> Tensor:
        magnitudes = self.codes.view(torch.uint8) & 0x7F
        if spare := -self.shape[1] % self.block_size:
            magnitudes = pad(magnitudes, (0, spare))
        return magnitudes.unflatten(1, (-1, self.block_size)).amax(-1) != 0

    def _check_parts(self) -> None:
        codes, scales = self.codes, self.scales
        if codes.dtype != FP8.code_dtype or codes.ndim != 2 or codes.numel() == 0:
            raise ValueError(
                "codes must be a non-empty float8_e4m3fn [N, K], "
                f"not {codes.dtype} {list(codes.shape)}"
            )
        if scales.dtype not in (FP8.scale_dtype, MXFP8.scale_dtype):
            raise ValueError(f"scales must be float32, or uint8 (MXFP8), not {scales.dtype}")

    def _check_values(self) -> None:
        # NaN has all of a code's bits set, but for the sign.
        has_nan = (
            self.codes.view(torch.int8).max() == 127 or self.codes.view(torch.uint8).max() == 255
        )
        if has_nan or not decode_scales(self.scales).isfinite().all():
            raise ValueError("the weight or its scale holds NaN or infinity")

    def _scaled(self, values: Tensor) -> Tensor:
        scales = decode_scales(self.scales)
        if self.spec.block_size:
            scales = scales.repeat_interleave(self.block_size, 1)[:, : self.shape[1]]
        return values.mul_(scales)


def quantized_tensor(
    codes: Tensor, scales: Tensor, global_scale: Tensor | None = None
) -> QuantizedTensor:
    """Of the class that the codes call for."""
    return (FP8Tensor if codes.dtype == FP8.code_dtype else FP4Tensor)(codes, scales, global_scale)
