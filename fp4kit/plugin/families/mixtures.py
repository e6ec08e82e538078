"""Routed experts beside a shared one."""

from typing import Any

from torch import nn

from ...kernels.step import Norm, Part, Router
from ...runtime.ops import AddExperts, AddModule, Multiply, Op, Project, Shared
from .modules import gate_of, linear, stacks
from .reader import Reader


def shared_expert(read: Reader, norm: Norm, mlp: Any) -> list[Op] | None:
    """The ops that leave an MLP's result in x, if any can."""
    if not read.is_own(mlp) or not (gate := gate_of(mlp.act_fn)):
        return None
    up = Project(norm, linear(mlp.gate_proj), linear(mlp.up_proj), gate=gate)
    return [up, Multiply(linear(mlp.down_proj), read.dtype)]


def softmax_mixture(read: Reader, norm_module: nn.Module, block: Any) -> list[Op]:
    """Qwen's, whose shared expert has a gate. Some layers have a plain MLP instead."""
    if not hasattr(block, "experts"):
        return read.mlp(norm_module, block)
    norm, router, experts = read.norm(norm_module), block.gate, block.experts
    is_plain = read.is_own(block) and read.is_own(router) and linear(block.shared_expert_gate).part
    if not (is_plain and (shared := shared_expert(read, norm, block.shared_expert))):
        return [AddModule(norm, block)]
    logits, (gate,) = (
        Part(read.floats(router, "weight")),
        read.matrices(block, "shared_expert_gate"),
    )
    choice = Router(router.top_k, getattr(router, "norm_topk_prob", True))
    return [*shared, AddExperts(norm, logits, choice, experts, stacks(experts), Shared(gate))]
