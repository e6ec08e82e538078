"""What a split module exchanges with the other ranks, around its own forward.

These are forward hooks, so they stay in place when `dequantize_model` swaps the module.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .shard import share

Collective = Callable[[Tensor], Tensor]


class Exchange:
    """By default the module takes whole inputs, and keeps its share of the outputs."""

    def attach(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self.before)
        module.register_forward_hook(self.after, prepend=True)

    def before(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (_used_by_all(inputs[0]),)

    def after(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output


@dataclass
class GatherOutputs(Exchange):
    width: int

    def after(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return _differentiably(output, partial(_gather, self.width), _take)


@dataclass
class SumOutputs(Exchange):
    """For a module with a share of the columns."""

    takes_whole_inputs: bool

    def before(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if not self.takes_whole_inputs:
            return inputs
        return (_differentiably(inputs[0], _take, partial(_gather, inputs[0].shape[-1])),)

    def after(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return _differentiably(output, _sum, _same)


@dataclass
class SumExperts(Exchange):
    """Every rank sees every token, and runs the experts that it has."""

    experts: slice
    router_is_split: bool  # if so, it has numbered them for this rank already

    def before(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, chosen, weights = inputs
        if not self.router_is_split:
            first, stop = self.experts.start, self.experts.stop
            elsewhere = (chosen < first) | (chosen >= stop)
            chosen = (chosen - first).masked_fill(elsewhere, stop - first)  # an index to skip
            weights = _used_by_all(weights).masked_fill(elsewhere, 0)
        return _used_by_all(x), chosen, weights

    def after(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return _differentiably(output, _sum, _same)


@dataclass
class ShareRotaryKey(Exchange):
    """For latent attention's whole projection, whose last outputs go straight to split heads."""

    width: int

    def before(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs

    def after(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        latent, key = output.tensor_split([output.shape[-1] - self.width], -1)
        return torch.cat([latent, _used_by_all(key)], -1)


def is_split(module: nn.Module) -> bool:
    """Whether fp4kit or torch has spread this module's own weights over several ranks."""
    hooks = module._forward_hooks.values()
    if any(isinstance(getattr(hook, "__self__", None), Exchange) for hook in hooks):
        return True
    tensors = sys.modules.get("torch.distributed.tensor")  # slow to import, and then not in use
    parameters = module.parameters(recurse=False)
    return tensors is not None and any(isinstance(each, tensors.DTensor) for each in parameters)


class _Collective(torch.autograd.Function):
    """Each step is the other's gradient. They get copies, because they may work in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        ctx.steps = backward, forward
        return forward(x.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Collective.apply(gradient, *ctx.steps), None, None


def _differentiably(x: Tensor, forward: Collective, backward: Collective) -> Tensor:
    if torch.is_grad_enabled() and x.requires_grad:
        return _Collective.apply(x, forward, backward)
    return forward(x)


def _used_by_all(x: Tensor) -> Tensor:
    """Each rank finds only a part of its gradient."""
    return _differentiably(x, _same, _sum)


def _same(x: Tensor) -> Tensor:
    return x


def _sum(x: Tensor) -> Tensor:
    x = x.contiguous()
    dist.all_reduce(x)
    return x


def _take(x: Tensor) -> Tensor:
    return x[..., share(x.shape[-1], dist.get_rank(), dist.get_world_size())].contiguous()


def _gather(width: int, x: Tensor) -> Tensor:
    """A collective wants parts of one size, so the shorter ones travel padded."""
    ranks = dist.get_world_size()
    x = nn.functional.pad(x, (0, -(-width // ranks) - x.shape[-1])).contiguous()
    parts = [torch.empty_like(x) for _ in range(ranks)]
    dist.all_gather(parts, x)
    runs = (share(width, rank, ranks) for rank in range(ranks))
    return torch.cat([p[..., : r.stop - r.start] for p, r in zip(parts, runs, strict=True)], -1)
