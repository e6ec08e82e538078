"""The choices that decide a quantized checkpoint's bytes."""

import operator
import warnings
from dataclasses import dataclass

from torch import Tensor

from ..formats import get_format
from ..quantize.transforms import block_rotation

ROTATIONS = ("none", "fused", "block")
EFFORTS = ("normal", "high")
_SELF_CALIBRATE = "add --self-calibrate (self_calibrate=True)"


@dataclass(frozen=True)
class Recipe:
    """The fields are `quantize_model`'s arguments."""

    is_calibrated: bool = False
    rotate: str = "none"
    activations: str | None = None
    fit_transform: bool = False
    seed: int = 0
    self_calibrate: bool = False
    effort: str = "normal"

    def __post_init__(self) -> None:
        if self.activations not in (None, "fp4"):
            raise ValueError(
                f"activations must be None or 'fp4', not {self.activations!r}. 'fp8' needs no "
                "calibration: choose it when you load the result."
            )
        object.__setattr__(self, "seed", operator.index(self.seed))  # it may be NumPy's
        if self.rotate not in ROTATIONS:
            raise ValueError(
                f"unknown rotation {self.rotate!r}: choose one of {', '.join(ROTATIONS)}"
            )
        if self.effort not in EFFORTS:
            raise ValueError(f"unknown effort {self.effort!r}: choose {' or '.join(EFFORTS)}")
        if self.effort != "normal" and not self.is_calibrated:
            raise ValueError(f"high effort needs calibration data. Without any, {_SELF_CALIBRATE}.")
        if self.activations and not self.is_calibrated:
            raise ValueError(
                f"fp4 activations need calibration data. Without any, {_SELF_CALIBRATE}, or leave "
                "them out here and load the result with activations='fp4'."
            )

    def give_warnings(self, can_write_text: bool) -> None:
        if can_write_text and not self.is_calibrated:
            _warn(f"for far less error, with no data, {_SELF_CALIBRATE}")
        if self.rotate != "none" and not self.is_calibrated:
            _warn("a rotation without calibration makes the model worse than no rotation does")
        if self.rotate == "block" and self.fit_transform:
            _warn("the transform fitted for fp4 activations takes the block rotation's place")

    def rotation(self, format: str) -> Tensor | None:
        """The block rotation, if there is one. All layers of an FP4 format share it."""
        spec = get_format(format)
        is_rotated = self.rotate == "block" and not self.fit_transform and spec.code_bits == 4
        return block_rotation(spec.block_size, self.seed) if is_rotated else None


def _warn(message: str) -> None:
    warnings.warn(f"fp4kit: {message}", stacklevel=4)
