"""GPTQ with a scale search: each column makes up for the rounding errors of those before it.

With H = U U^T and U upper triangular, the loss |(W - Q) U|^2 has one term for each column, which
depends on that column and the earlier ones alone. So one Cholesky factor serves, with no inverse.

Everything is held transposed, a column of the weight in each row. A column takes seven launches
for all rows and all candidate scales together, and nothing in the loops waits for the device.
"""

import torch
from torch import Tensor

from ..formats import Format, numbers
from .hessian import damped_cholesky, typical_energy
from .scales import candidate_scales


def round_with_feedback(
    weight: Tensor, hessian: Tensor, spec: Format, steps: Tensor
) -> tuple[Tensor, Tensor]:
    """Codes and block scales for a float32 [N, K] that is already divided by its global scale."""
    size, (rows, columns) = spec.block_size, weight.shape
    order = _visiting_order(hessian.diagonal().double(), size)
    feedback, costs = _factor(hessian, order)
    own = feedback.view(-1, size, columns // size, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    identity = torch.eye(size, dtype=torch.float32, device=weight.device).expand_as(own)
    inverses = torch.linalg.solve_triangular(own, identity, upper=False).contiguous()

    # A block's rows hold its weights until it is visited, and its errors from then on.
    errors = weight.T[order]
    codes = torch.empty_like(errors)
    scales = weight.new_empty((columns // size, rows), dtype=torch.uint8)
    for index, start in enumerate(range(0, columns, size)):
        block = slice(start, start + size)
        owed = feedback[block, :start] @ errors[:start]
        ideal = torch.addmm(errors[block], inverses[index], owed)
        candidates = candidate_scales(ideal.abs().amax(0), spec, steps)
        factors = numbers.decode_scales(candidates.view(spec.scale_dtype))
        rounded, best = _try_scales(ideal, factors, inverses[index], costs[block])
        codes[block], scales[index] = rounded, candidates.gather(0, best)[0]
        errors[block].addcmul_(rounded, factors.gather(0, best), value=-1)

    del errors, feedback, own
    packed = numbers.encode(codes[order.argsort()].T).contiguous()
    return packed, scales[order[::size].argsort()].T.contiguous().view(spec.scale_dtype)


def _visiting_order(energies: Tensor, size: int) -> Tensor:
    """Whole blocks from the most energy to the least, and likewise the columns in each."""
    blocks = energies.view(-1, size)
    outer = blocks.sum(1).argsort(descending=True, stable=True)
    inner = blocks[outer].argsort(dim=1, descending=True, stable=True)
    return (outer[:, None] * size + inner).flatten()


def _factor(hessian: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """U^T with its rows scaled to a unit diagonal, and each column's cost of a squared error."""
    backwards = order.flip(0)
    ordered = hessian[backwards[:, None], backwards]
    ordered = ordered.div_(typical_energy(ordered.diagonal().double())).float()
    factor = damped_cholesky(ordered).T.flip(0, 1).contiguous()
    pivots = factor.diagonal().clone()
    return factor.div_(pivots[:, None]), pivots.square()


def _try_scales(
    ideal: Tensor, factors: Tensor, inverse: Tensor, costs: Tensor
) -> tuple[Tensor, Tensor]:
    """Rounds a block [size, N] under each of [candidates, N]: the best codes, and their index."""
    misses = (ideal[:, None] / factors).flatten(1)
    rounded = []
    for column, (target, shares) in enumerate(zip(misses, inverse, strict=True)):
        if column:
            target.addmv_(misses[:column].T, shares[:column], alpha=-1)
        rounded.append(numbers.round_to_codes(target))
        target.sub_(rounded[-1])
    # In units of the nearest scale, so that squares neither overflow nor vanish.
    losses = (costs @ misses.square_()).view_as(factors) * (factors / factors[0]).square_()
    best = losses.min(0, keepdim=True).indices
    codes = torch.stack(rounded).view(len(ideal), *factors.shape)
    return codes.gather(1, best.expand(len(ideal), 1, -1))[:, 0], best
