"""transformers' fused experts modules, seen through one convention.

They hold `gate_up_proj` and `down_proj` for all experts, as [E, N, K] or transposed, with gate and
up rows in halves or alternating. Ours are [E, N, K] and alternate, so that one thread of the GEMM
ends up with a gate and its up.
"""

import torch
from torch import Tensor, nn

from ...kernels.backend import GELU_GATE, Gate
from . import hooks


def is_dense_experts(module: nn.Module) -> bool:
    flags = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
    return all(flag in module.__dict__ for flag in flags) and hasattr(module, "down_proj")


def projection_names(module: nn.Module) -> tuple[str, str]:
    return ("gate_up_proj" if module.has_gate else "up_proj"), "down_proj"


def projection_shape(module: nn.Module, name: str) -> tuple[int, int, int]:
    """E, N and K."""
    experts, *sizes = getattr(module, name).shape
    rows, columns = reversed(sizes) if module.is_transposed else sizes
    return experts, rows, columns


def unsupported_part(module: nn.Module) -> str | None:
    """Whatever the module holds besides its two projections."""
    if getattr(module, "has_post_expert_norm", False):
        return "a norm after each expert"
    known = {name + suffix for name in projection_names(module) for suffix in ("", "_bias")}
    names = (name for name, _ in (*module.named_parameters(), *module.named_buffers()))
    return next((name for name in names if name not in known), None)


def _is_in_halves(module: nn.Module, name: str) -> bool:
    return name == "gate_up_proj" and bool(module.is_concatenated)


def to_our_order(module: nn.Module, name: str, tensor: Tensor) -> Tensor:
    """One expert's weight or bias, as the module holds it, to [N, K] or [N]."""
    tensor = tensor.t() if module.is_transposed else tensor
    if _is_in_halves(module, name):
        return tensor.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
    return tensor


def to_their_order(module: nn.Module, name: str, tensor: Tensor) -> Tensor:
    if _is_in_halves(module, name):
        tensor = torch.cat([tensor[0::2], tensor[1::2]])
    return tensor.t() if module.is_transposed else tensor


def activate(module: nn.Module, y: Tensor) -> Tensor:
    """The module's own activation, over outputs in our order."""
    if not module.has_gate:
        return module.act_fn(y)  # type: ignore[operator]
    if module.is_concatenated:
        y = torch.cat([y[..., 0::2], y[..., 1::2]], -1)
    return hooks.apply_gate(module, y)


def fusable_gate(module: nn.Module) -> Gate | None:
    """The GEMM's gate that computes what the module's does, found by trying them."""
    if not module.has_gate:
        return None
    candidates = [Gate(), GELU_GATE]
    if all(isinstance(getattr(module, name, None), int | float) for name in ("alpha", "limit")):
        candidates.append(Gate(float(module.alpha), float(module.limit), 1.0))  # type: ignore[arg-type]
    width = projection_shape(module, "gate_up_proj")[1]
    # Every width of value up to far past any limit, as gate and as up. float32 would lose
    # the tail of a GELU.
    sizes = torch.logspace(-1, 5, 32, dtype=torch.float64, device="cpu")[:, None]
    probe = sizes * torch.arange(width, dtype=torch.float64, device="cpu").sin()
    wanted = activate(module, probe).double()
    return next((gate for gate in candidates if gate(probe).allclose(wanted, 1e-4, 1e-5)), None)
