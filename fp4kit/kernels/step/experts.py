"""The experts' products for a few tokens, which need no sorting, and the sum of their results."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import get_format
from ..backend import Gate, PackedWeight
from ..cuda import layout
from ..cuda.arguments import pack
from ..cuda.compiler import Variant
from ..cuda.kernel import type_macros
from ..routing import Routing
from .launch import gpu_of, launch
from .projection import Part, can_fuse
from .residual import Stream
from .router import Choice

_UP_WARPS, _DOWN_WARPS = 4, 8
_MOST_UNSORTED_TOKENS = 8


class Sum(NamedTuple):
    """Where the weighted sum of each token's results goes, and what joins it."""

    target: Stream | Tensor  # added to a folded stream, or stored
    shared: Tensor | None = None  # a shared expert's result

    def fields(self, choice: Choice) -> dict[str, object]:
        """Those of a Sum, in moe/sum.cuh."""
        target, gates = self.target, choice.shared_logits
        place = {"sums": target} if isinstance(target, Tensor) else {"residual": target.as_target()}
        shared = {"shared": self.shared, "shared_logits": gates}
        return {**place, **shared, "logit_stride": 0 if gates is None else gates.stride(0)}


def fits_unsorted(x: Tensor, up: PackedWeight, down: PackedWeight, choice: Choice) -> bool:
    """Whether `experts_up` and `experts_down` can take these, and few tokens share an expert."""
    tokens, top_k, budget = len(x), choice.router.top_k, gpu_of(x).shared_budget(2)
    are_few = tokens == 1 or tokens <= min(_MOST_UNSORTED_TOKENS, choice.experts / (3 * top_k))
    return are_few and all(
        can_fuse([Part(weight)], tokens, x.dtype)
        and weight.rows % (choice.experts * layout.TILE_ROWS) == 0
        and weight.columns % layout.PIECE_COLUMNS == 0
        and _shared_bytes(weight, strips) <= budget
        for weight, strips in ((up, 1), (down, top_k))
    )


def experts_up(x: Tensor, part: Part, gate: Gate | None, choice: Choice) -> Tensor:
    """[tokens * top k, N], through the gate or else a squared ReLU."""
    weight = part.weight
    assert isinstance(weight, PackedWeight)
    rows, pairs = weight.rows // choice.experts, len(x) * choice.router.top_k
    y = x.new_empty(pairs, rows // 2 if gate else rows)
    argument = pack(
        "experts_up", **_operands(x, part, choice), y=y, gate=(gate or Gate())._asdict()
    )
    variant = experts_up_variant(gpu_of(x).arch, weight, choice, bool(gate))
    grid = (rows // layout.TILE_ROWS, pairs, 1)
    launch(variant, x, grid, 32 * _UP_WARPS, argument, _shared_bytes(weight, 1))
    return y


def experts_down(x: Tensor, part: Part, choice: Choice, total: Sum) -> tuple[Tensor, Tensor]:
    """Makes the sum from what `experts_up` gave. It returns what `choose_experts` would."""
    weight = part.weight
    assert isinstance(weight, PackedWeight)
    (chosen, weights), top_k = choice.new_routing(), choice.router.top_k
    results = {"sum": total.fields(choice), "chosen": chosen, "weights": weights}
    argument = pack("experts_down", **_operands(x, part, choice), **results)
    variant = experts_down_variant(gpu_of(x).arch, weight, choice)
    grid = (weight.rows // choice.experts // layout.TILE_ROWS, len(chosen), 1)
    launch(variant, x, grid, 32 * top_k * _slices(top_k), argument, _shared_bytes(weight, top_k))
    return chosen, weights


def combine_experts(
    y: Tensor, routing: Routing, weights: Tensor, choice: Choice, total: Sum
) -> None:
    """Makes the sum from sorted results."""
    from ..cuda.routing import combine_into  # it needs cuda-bindings

    combine_into(gpu_of(y), y, routing, weights, total.fields(choice))


def experts_up_variant(arch: str, weight: PackedWeight, choice: Choice, is_gated: bool) -> Variant:
    macros = _macros(weight, choice, _UP_WARPS)
    return Variant.of("experts_up", arch, **macros, gated=int(is_gated))


def experts_down_variant(arch: str, weight: PackedWeight, choice: Choice) -> Variant:
    return Variant.of("experts_down", arch, **_macros(weight, choice, _slices(choice.router.top_k)))


def _slices(top_k: int) -> int:
    return max(1, _DOWN_WARPS // top_k)


def _macros(weight: PackedWeight, choice: Choice, slices: int) -> dict[str, object]:
    sizes = {"pieces": layout.count_pieces(weight.columns), "k_slices": slices}
    return choice.macros() | type_macros(get_format(weight.format), choice.dtype) | sizes


def _operands(x: Tensor, part: Part, choice: Choice) -> dict[str, object]:
    return {"x": x, "stack": part.addresses(), "choice": choice.fields()}


def _shared_bytes(weight: PackedWeight, strips: int) -> int:
    piece = (
        layout.piece_bytes(get_format(weight.format)) + torch.half.itemsize * layout.PIECE_COLUMNS
    )
    return strips * layout.count_pieces(weight.columns) * piece
