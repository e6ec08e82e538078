"""Routed experts beside a shared one."""

from typing import Any

from torch import nn

from ...kernels.step import Router
from ...runtime.ops import AddExperts, AddModule, Multiply, Op, Project, Shared
from .modules import linear, stacks
from .reader import Reader


def shared_expert(read: Reader, norm: nn.Module, mlp: Any) -> tuple[Project, Multiply] | None:
    """The ops that leave an MLP's result in x, if any can."""
    up = read.first_half(norm, mlp)
    return (up, Multiply(linear(mlp.down_proj), read.dtype)) if up else None


def softmax_mixture(read: Reader, norm: nn.Module, block: Any) -> list[Op]:
    """Qwen's, whose shared expert has a gate. Some layers have a plain MLP instead."""
    if not hasattr(block, "experts"):
        return read.mlp(norm, block)
    found = read.is_own(block) and linear(block.shared_expert_gate).part and read.router(block.gate)
    if not (found and (shared := shared_expert(read, norm, block.shared_expert))):
        return [AddModule(read.norm(norm), block)]
    (router, logits), experts = found, block.experts
    choice = Router(router.top_k, getattr(router, "norm_topk_prob", True))
    gate = Shared(read.matrices(block, "shared_expert_gate")[0])
    return [*shared, AddExperts(shared[0].norm, logits, choice, experts, stacks(experts), gate)]


def sigmoid_mixture(read: Reader, norm: nn.Module, block: Any) -> list[Op]:
    """DeepSeek's, which chooses within the best groups. Some layers have a plain MLP instead."""
    if not hasattr(block, "experts"):
        return read.mlp(norm, block)
    found = read.is_own(block) and read.router(block.gate)
    if not (found and (shared := shared_expert(read, norm, block.shared_experts))):
        return [AddModule(read.norm(norm), block)]
    (router, logits), experts = found, block.experts
    choice = Router(
        router.top_k,
        bool(router.norm_topk_prob),
        is_sigmoid=True,
        correction=read.floats(router, "e_score_correction_bias"),
        groups=router.num_group,
        top_groups=router.topk_group,
        factor=router.routed_scaling_factor,
    )
    return [*shared, AddExperts(shared[0].norm, logits, choice, experts, stacks(experts), Shared())]
