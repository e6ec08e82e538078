"""The block scales that a search tries."""

import torch
from torch import Tensor

from ..formats import MXFP4, NVFP4, Format, numbers

# Scale bytes, as steps from the nearest. Eight E4M3 steps double a scale, so NVFP4's run from
# clipping a block's largest value a little to putting it on the code 3.
_SEARCH_STEPS = {MXFP4: (0, -1, 1), NVFP4: (0, -2, -1, 1, 2, 3, 4, 5, 6, 7)}
_BYTE_RANGE = {MXFP4: (0, 254), NVFP4: (1, 126)}


def search_steps(spec: Format, method: str, device: torch.device) -> Tensor:
    steps = _SEARCH_STEPS[spec] if method == "search" else (0,)
    return torch.tensor(steps, dtype=torch.int16, device=device)


def candidate_scales(largest: Tensor, spec: Format, steps: Tensor) -> Tensor:
    """Scale bytes [steps, ...] for blocks with these maxima. The nearest scale comes first."""
    rule = numbers.nearest_mx_scales if spec.has_exponent_scales else numbers.nearest_nv_scales
    stepped = rule(largest).view(torch.uint8) + steps.view(-1, *[1] * largest.ndim)
    return stepped.clamp_(*_BYTE_RANGE[spec]).to(torch.uint8)


def least_squares_scales(magnitudes: Tensor, spec: Format, steps: Tensor) -> Tensor:
    """For blocks [..., block size], the candidate that leaves the least squared error."""
    best, *others = candidate_scales(magnitudes.amax(-1), spec, steps)
    if not others:
        return best.view(spec.scale_dtype)
    # Errors are in units of the nearest scale, so that squares neither overflow nor vanish.
    unit = numbers.decode_scales(best.view(spec.scale_dtype))

    def squared_error(scale_bytes: Tensor) -> Tensor:
        scales = numbers.decode_scales(scale_bytes.view(spec.scale_dtype))
        scaled = magnitudes / scales[..., None]
        return numbers.round_to_codes(scaled).sub_(scaled).square_().sum(-1) * (scales / unit) ** 2

    least = squared_error(best)
    for candidate in others:
        error = squared_error(candidate)
        best, least = candidate.where(error < least, best), error.minimum(least)
    return best.view(spec.scale_dtype)
