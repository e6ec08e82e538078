"""Run-time transforms of each block of a layer's input: blocks @ H / sqrt(n).

H is [n, n] for all blocks alike, or [K / n, n, n]. The weight takes the inverse, so the product is
the same until the two are rounded.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..checkpoints.transforms import sylvester
from ..kernels import random_orthogonal
from .hessian import DAMPING, NOT_FINITE, typical_energy


def multiply_blocks(x: Tensor, matrices: Tensor) -> Tensor:
    size = matrices.shape[-1]
    blocks = x.unflatten(-1, (-1, size))
    if matrices.ndim == 2:
        return (blocks @ matrices * size**-0.5).flatten(-2)
    return (torch.einsum("...bi,bij->...bj", blocks, matrices) * size**-0.5).flatten(-2)


def fold_inverse(weight: Tensor, matrices: Tensor) -> Tensor:
    """The float32 weight that gives the same outputs from transformed inputs."""
    inverse = torch.linalg.inv(matrices.cpu().double()).mT * matrices.shape[-1]
    return multiply_blocks(weight.float(), inverse.float().to(weight.device))


def block_rotation(size: int, seed: int) -> Tensor:
    return random_orthogonal(size, seed, device="cpu") * size**0.5


def fit_transform(weights: Iterable[Tensor], inputs: Iterable[Tensor], size: int) -> Tensor:
    """A matrix for each block, from the second moments of the weights and of the inputs.

    It gives both the same moments, and then spreads those evenly over the block with a Hadamard
    matrix, after WUSH (arXiv 2512.00956). Its entries fit bfloat16, which is how they are stored.
    """
    of_weights, of_inputs = (_block_moments(each, size) for each in (weights, inputs))
    left, right = torch.linalg.cholesky(of_weights), torch.linalg.cholesky(of_inputs)
    directions, strengths, _ = torch.linalg.svd(left.mT @ right)
    matrices = (left @ directions * strengths[:, None].rsqrt()) @ sylvester(size).to(left)
    # Both now have the energy sum(strengths) in a block. Give the weights their own back.
    energy = of_weights.diagonal(dim1=1, dim2=2).sum(1)
    return (matrices * (strengths.sum(1) / energy).sqrt()[:, None, None]).bfloat16().float()


def _block_moments(parts: Iterable[Tensor], size: int) -> Tensor:
    """Damped, and on the CPU in float64, where many small factorizations are quick and exact."""
    split = (part.float().reshape(-1, part.shape[-1] // size, size) for part in parts)
    total = sum(torch.einsum("tbi,tbj->bij", blocks, blocks).double() for blocks in split)
    moments = torch.as_tensor(total).cpu()
    if not moments.isfinite().all():
        raise ValueError(NOT_FINITE)
    energies = moments.diagonal(dim1=1, dim2=2)
    energies += DAMPING * (typical_energy(energies) + DAMPING * energies)
    return moments
