"""GPTQ with a scale search: each column makes up for the rounding errors of those before it.

With H = U U^T and U upper triangular, the loss |(W - Q) U|^2 has one term for each column, which
depends on that column and the earlier ones alone. So one Cholesky factor serves, with no inverse.

Given a Hessian of the outputs too, G = V V^T, the loss is |V^T (W - Q) U|^2, and rows make up for
earlier rows in the same way (YAQA, arXiv 2505.22988). The rows are cut into groups. A tile waits
for those above it and to its left, so each anti-diagonal is rounded at once:

                 blocks of columns
    groups     | 0  1  2  3  4 |      the step in which each tile is rounded
    of rows    | 1  2  3  4  5 |      without G, there is one group
               | 2  3  4  5  6 |

Everything is held transposed, a column of the weight in each row. A column takes seven launches
for all rows and all candidate scales together, and nothing in the loops waits for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formats import Format, numbers
from .hessian import damped_cholesky, typical_energy
from .scales import candidate_scales

# Rows of one group cannot make up for one another. With 32, that is 3% of all pairs.
_GROUPS = 32


class _Columns(NamedTuple):
    """The factor of H, by blocks in the order of their visits."""

    order: Tensor  # [K]
    feedback: Tensor  # [blocks, size, K]: from the earlier blocks
    own: Tensor  # [blocks, size, size]: within a block
    inverses: Tensor  # of `own`
    costs: Tensor  # [blocks, size]: the weight of each column's squared error


def round_with_feedback(
    weight: Tensor,
    hessian: Tensor,
    spec: Format,
    steps: Tensor,
    output_hessians: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """Codes and block scales for a float32 [N, K] that is already divided by its global scale.

    Args:
        output_hessians: the blocks on the diagonal of G, which together span the N rows.
    """
    columns = _factor_columns(hessian, spec.block_size)
    if output_hessians:
        parts = zip(weight.split(list(map(len, output_hessians))), output_hessians, strict=True)
        rounded = [_round_both_ways(*part, columns, spec, steps) for part in parts]
        codes, scales = map(torch.cat, zip(*rounded, strict=True))
    else:
        codes, scales = _round_tiles(weight, None, columns, spec, steps)
    return codes.contiguous(), scales.contiguous().view(spec.scale_dtype)


def _round_both_ways(
    weight: Tensor, hessian: Tensor, columns: _Columns, spec: Format, steps: Tensor
) -> tuple[Tensor, Tensor]:
    rows, spare = len(weight), -len(weight) % _GROUPS
    weight, hessian = pad(weight, (0, 0, 0, spare)), pad(hessian, (0, spare, 0, spare))
    order = hessian.diagonal().argsort(descending=True, stable=True)
    factor = _factor(hessian, order)[0].unflatten(0, (_GROUPS, -1))
    # Nothing passes within a group, so its block on the diagonal is divided out.
    feedback = torch.linalg.solve_triangular(_diagonal_blocks(factor), factor, upper=False)
    codes, scales = _round_tiles(weight[order], feedback.mT, columns, spec, steps)
    places = order.argsort()[:rows]
    return codes[places], scales[places]


def _round_tiles(
    weight: Tensor, row_feedback: Tensor | None, columns: _Columns, spec: Format, steps: Tensor
) -> tuple[Tensor, Tensor]:
    """Packed codes and scale bytes. `row_feedback` is [groups, N, rows in a group]."""
    groups, (blocks, size) = 1 if row_feedback is None else len(row_feedback), columns.costs.shape
    height, indices = len(weight) // groups, torch.arange(max(groups, blocks), device=weight.device)
    # A tile holds its weights until it is visited, and its errors from then on.
    errors = weight.unflatten(0, (groups, height)).mT[:, columns.order].contiguous()
    tiles = errors.view(groups, blocks, size, height)
    codes = torch.empty_like(tiles)
    scales = weight.new_empty((groups, blocks, height), dtype=torch.uint8)
    # (W - Q) U, for the rows below to make up for.
    left = weight.new_zeros((blocks, size, 0 if row_feedback is None else groups, height))
    for step in range(groups + blocks - 1):
        top, bottom = max(0, step - blocks + 1), min(groups, step + 1)
        group, done = indices[top:bottom], (step - top) * size
        block = step - group
        owed = in_row = columns.feedback[block, :, :done] @ errors[top:bottom, :done]
        if row_feedback is not None:
            above = left[block, :, :bottom].flatten(2)
            owed = torch.baddbmm(in_row, above, row_feedback[top:bottom, : bottom * height])
        tile, inverses = tiles[group, block], columns.inverses[block]
        ideal = torch.baddbmm(tile, inverses, owed)
        candidates = candidate_scales(ideal.abs().amax(1), spec, steps).transpose(0, 1).contiguous()
        factors = numbers.decode_scales(candidates.view(spec.scale_dtype))
        rounded, best = _try_scales(ideal, factors, inverses, columns.costs[block])
        codes[group, block], scales[group, block] = rounded, candidates.gather(1, best)[:, 0]
        tiles[group, block] = tile.addcmul_(rounded, factors.gather(1, best), value=-1)
        if row_feedback is not None:
            left[block, :, group] = in_row.baddbmm_(columns.own[block], tile)

    del errors, tiles, left
    packed = numbers.encode(codes.flatten(1, 2)[:, columns.order.argsort()].mT)
    return packed.flatten(0, 1), scales[:, columns.order[::size].argsort()].mT.flatten(0, 1)


def _factor_columns(hessian: Tensor, size: int) -> _Columns:
    order = _visiting_order(hessian.diagonal().double(), size)
    factor, costs = _factor(hessian, order)
    feedback = factor.unflatten(0, (-1, size))
    own = _diagonal_blocks(feedback).clone()
    _diagonal_blocks(feedback).zero_()
    identity = torch.eye(size, dtype=torch.float32, device=hessian.device).expand_as(own)
    inverses = torch.linalg.solve_triangular(own, identity, upper=False).contiguous()
    return _Columns(order, feedback, own, inverses, costs.view(-1, size))


def _diagonal_blocks(strips: Tensor) -> Tensor:
    """A view, [blocks, size, size], of a square matrix that is held as [blocks, size, width]."""
    return strips.unflatten(2, strips.shape[:2]).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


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
    ideal: Tensor, factors: Tensor, inverses: Tensor, costs: Tensor
) -> tuple[Tensor, Tensor]:
    """Rounds [tiles, size, rows] under each of [tiles, candidates, rows].

    Gives the best codes, and the index of their candidate.
    """
    misses = (ideal[:, :, None] / factors[:, None]).flatten(2)
    rounded = []
    for column, target in enumerate(misses.split(1, 1)):
        if column:
            target.baddbmm_(inverses[:, column, None, :column], misses[:, :column], alpha=-1)
        rounded.append(numbers.round_to_codes(target))
        target.sub_(rounded[-1])
    # In units of the nearest scale, so that squares neither overflow nor vanish.
    losses = (costs[:, None] @ misses.square_()).view_as(factors)
    best = losses.mul_((factors / factors[:, :1]).square_()).min(1, keepdim=True).indices
    codes = torch.cat(rounded, 1).unflatten(2, factors.shape[1:])
    return codes.gather(2, best[:, None].expand_as(codes[:, :, :1]))[:, :, 0], best
