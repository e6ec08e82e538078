"""Quantize one matrix, choosing each block's scale by a rule or by a search."""

import math

import torch
from torch import Tensor

from ..formats import MXFP4, NVFP4, Format, FP4Tensor, get_format, numbers, row_chunks

METHODS = ("search", "nearest")

# Scale bytes to try, as steps from the nearest. Eight E4M3 steps double a scale, so NVFP4's run
# from clipping a block's largest value a little to putting it on the code 3.
_SEARCH_STEPS = {MXFP4: (-1, 1), NVFP4: (-2, -1, 1, 2, 3, 4, 5, 6, 7)}
_SCALE_BYTE_RANGE = {MXFP4: (0, 254), NVFP4: (1, 126)}


@torch.no_grad()
def quantize_tensor(
    dense: Tensor,
    format: str,
    method: str = "search",
    *,
    global_scale: Tensor | float | None = None,
) -> FP4Tensor:
    """Quantize an [N, K] matrix on its own device, a few rows at a time.

    Args:
        format: "nvfp4" or "mxfp4".
        method: "nearest" derives each block's scale from its largest value. "search" also tries
            the scales around that one, and keeps the one with the least squared error.
        global_scale: NVFP4's multiplier, for weights that must share one. By default it puts the
            largest weight on the largest code and scale.
    """
    spec = get_format(format)
    check_method(method)
    _check_matrix(dense, spec)
    largest = largest_magnitude(dense)
    multiplier = _choose_global_scale(spec, largest, global_scale, dense.device)

    rows, columns = dense.shape
    codes = dense.new_empty((rows, columns // 2), dtype=torch.uint8)
    scales = dense.new_empty((rows, columns // spec.block_size), dtype=spec.scale_dtype)
    for chunk in row_chunks(rows, columns, dense.device, parts=16):
        blocks = dense[chunk].float().contiguous().unflatten(1, (-1, spec.block_size))
        if multiplier is not None:
            blocks = blocks / multiplier
        chosen = _choose_scales(
            blocks.abs(), spec, _SEARCH_STEPS[spec] if method == "search" else ()
        )
        scales[chunk] = chosen
        codes[chunk] = numbers.encode(blocks / numbers.decode_scales(chosen)[..., None]).flatten(1)
    return FP4Tensor(codes, scales, multiplier)


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"unknown method {method!r}: choose {' or '.join(map(repr, METHODS))}")


def largest_magnitude(dense: Tensor) -> float:
    """max |dense|, without a temporary. Refuses NaN and infinity."""
    low, high = torch.stack([dense.detach().amin(), dense.detach().amax()]).float().tolist()
    if not (math.isfinite(low) and math.isfinite(high)):
        found = "NaN" if math.isnan(high) else "infinity"
        raise ValueError(f"the weight holds {found}, which FP4 cannot represent")
    return max(-low, high)


def global_scale_for(largest: float) -> float:
    """The NVFP4 multiplier that puts `largest` on the largest code and scale."""
    scale = largest / (numbers.LARGEST_CODE * numbers.LARGEST_E4M3)
    # Checkpoints store the reciprocal, which must be finite too.
    return max(scale, torch.finfo(torch.float32).tiny) if largest else 1.0


def _check_matrix(dense: Tensor, spec: Format) -> None:
    if not isinstance(dense, Tensor):
        raise TypeError(f"the weight must be a tensor, not {type(dense).__name__}")
    if not dense.is_floating_point() or dense.element_size() < 2:
        raise TypeError(f"the weight must be a float of 16 bits or more, not {dense.dtype}")
    if dense.ndim != 2 or dense.numel() == 0:
        raise ValueError(f"the weight must be a non-empty [N, K] matrix, not {list(dense.shape)}")
    if dense.shape[1] % spec.block_size:
        raise ValueError(
            f"K = {dense.shape[1]} is not a multiple of {spec.name}'s block of {spec.block_size}"
        )
    if dense.is_meta:
        raise ValueError("the weight is on the meta device, so it has no values to quantize")


def _choose_global_scale(
    spec: Format, largest: float, given: Tensor | float | None, device: torch.device
) -> Tensor | None:
    if spec is MXFP4:
        if given is not None:
            raise ValueError("mxfp4 has no global scale")
        return None
    scale = global_scale_for(largest) if given is None else float(given)
    if not 0 < scale < math.inf:
        raise ValueError(f"global_scale must be positive and finite, not {scale}")
    return torch.tensor(scale, dtype=torch.float32, device=device)


def _choose_scales(magnitudes: Tensor, spec: Format, steps: tuple[int, ...]) -> Tensor:
    """For blocks [..., block size], the best of the nearest scale and those `steps` from it."""
    rule = numbers.nearest_mx_scales if spec is MXFP4 else numbers.nearest_nv_scales
    nearest = rule(magnitudes.amax(-1))
    if not steps:
        return nearest
    # Errors are in units of the nearest scale, so that squares neither overflow nor vanish.
    unit = numbers.decode_scales(nearest)

    def squared_error(scale_bytes: Tensor) -> Tensor:
        scales = numbers.decode_scales(scale_bytes.view(spec.scale_dtype))
        scaled = magnitudes / scales[..., None]
        return (
            numbers.round_magnitudes(scaled).sub_(scaled).square_().sum(-1) * (scales / unit) ** 2
        )

    best = start = nearest.view(torch.uint8)
    least = squared_error(start)
    for step in steps:
        candidate = (start.short() + step).clamp_(*_SCALE_BYTE_RANGE[spec]).to(torch.uint8)
        error = squared_error(candidate)
        best, least = candidate.where(error < least, best), error.minimum(least)
    return best.view(spec.scale_dtype)
