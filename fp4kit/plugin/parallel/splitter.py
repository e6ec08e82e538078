"""Reads transformers' plan: what this rank keeps of each module, and which splits to refuse."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import nn

from ...formats import Format
from ..layers import dense_experts, hooks
from ..layers.surgery import naming
from .exchange import Exchange, GatherOutputs, ShareRotaryKey, SumExperts, SumOutputs
from .shard import ALL, WHOLE, Shard, share

# transformers names a style after the transposed weight: "colwise" cuts our rows.
_WHOLE = (None, "replicate")
_GATHERED = ("colwise_gather_output", "colwise_rep")
_SUMMED = ("rowwise", "rowwise_split_input", "rowwise_rep")


def as_rule(name: str) -> str:
    """A module's or a parameter's name as plans spell it, with * for each number."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


@dataclass(frozen=True)
class Split:
    shard: Shard = WHOLE
    exchange: Exchange | None = None


class Splitter:
    """`plan` maps rules to styles. Every rank refuses the same things."""

    def __init__(self, model: Any, plan: dict[str, str]) -> None:
        if not plan and not hooks.has_expert_plan(model):
            raise ValueError(f"{type(model).__name__} has no tp_plan in transformers to follow")
        self._model, self._plan = model, plan
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._check_heads()

    def split(self, name: str, module: nn.Module, format: Format | None) -> Split:
        """For a module that is still dense and whole, and will be held in `format`."""
        with naming(name):
            if dense_experts.is_dense_experts(module):
                return self._split_experts(module)
            style = self._style(name) or self._style(f"{name}.weight")
            return Split() if style in _WHOLE else self._split_linear(module, style, format)

    def cuts_rows_inside(self, module: Any, shard: Shard, run: int) -> bool:
        """Whether any rank's rows start inside a run of so many. All ranks get one answer."""
        ranks = () if shard.rows == ALL else range(self._ranks)
        return any(share(module.out_features, rank, self._ranks).start % run for rank in ranks)

    def _style(self, name: str) -> str | None:
        return self._plan.get(as_rule(name))

    def _split_experts(self, module: nn.Module) -> Split:
        experts = self._share(dense_experts.projection_shape(module, "down_proj")[0], "experts")
        exchange = SumExperts(experts, router_is_split="ep_router" in self._plan.values())
        return Split(replace(WHOLE, experts=experts), exchange)

    def _split_linear(self, layer: nn.Module, style: str | None, format: Format | None) -> Split:
        if not isinstance(layer, nn.Linear):
            raise ValueError(f"fp4kit splits linear layers, and not a {type(layer).__name__}")
        rows, columns = layer.out_features, layer.in_features
        if style == "colwise":
            self._check_even(rows, "outputs")
            return Split(replace(WHOLE, rows=self._share(rows, "outputs")), Exchange())
        if style in _GATHERED:
            return Split(replace(WHOLE, rows=self._share(rows, "outputs")), GatherOutputs(rows))
        if style in _SUMMED:
            self._check_even(columns, "inputs")
            if format and format.block_size:
                blocks = f"{format.name} blocks of {format.block_size} inputs"
                self._check_even(columns // format.block_size, blocks)
            shard = replace(WHOLE, columns=self._share(columns, "inputs"))
            return Split(shard, SumOutputs(takes_whole_inputs=style != "rowwise"))
        if style == "mla_kv_a_proj":
            return Split(
                WHOLE, ShareRotaryKey(self._model.config.get_text_config().qk_rope_head_dim)
            )
        raise ValueError(f"its style in the plan is {style!r}, which fp4kit cannot follow")

    def _check_heads(self) -> None:
        """Dense layers too: transformers would load them, and fail in the first forward."""
        for name, attention in self._model.named_modules():
            width = getattr(attention, "head_dim", None)
            for leaf, kind in (("k_proj", "key/value heads"), ("q_proj", "heads")):
                layer = getattr(attention, leaf, None) if isinstance(width, int) else None
                if width and layer is not None and self._style(f"{name}.{leaf}") == "colwise":
                    with naming(f"{name}.{leaf}"):
                        self._check_even(layer.out_features // width, kind)

    def _check_even(self, count: int, things: str) -> None:
        if count % self._ranks:
            raise ValueError(
                f"{self._ranks} ranks would cut one of its {count} {things}. Use a number of ranks "
                f"that divides {count}, such as {math.gcd(count, self._ranks)}."
            )

    def _share(self, count: int, things: str) -> slice:
        if count < self._ranks:
            raise ValueError(f"it has {count} {things}, too few for {self._ranks} ranks")
        return share(count, self._rank, self._ranks)
