"""Rotates the residual stream and the value heads inside the weights, at no cost at run time.

An RMS norm without a weight commutes with a rotation R. So each norm's weight is folded into the
layers that read it, those take W R, and the layers that add to the stream take R^T W.
"""

import re

import torch
from torch import Tensor

from ..formats import row_chunks
from ..kernels import random_orthogonal
from ..plugin import families
from ..plugin.layers.surgery import untie
from .source import DenseModel

# The tests hold every one to the unrotated logits.
ROTATING = {name: family for name, family in families.FAMILIES.items() if family.rotates}
_LAYER = r"(?P<layer>model\.layers\.(?P<index>\d+))"
_ROLES = {
    "embedding": r"model\.embed_tokens",
    "head": r"lm_head",
    "norm": rf"model\.norm|{_LAYER}\.(input|post_attention)_layernorm",
    "query": rf"{_LAYER}\.self_attn\.[qk]_proj",
    "value": rf"{_LAYER}\.self_attn\.(qk)?v_proj",
    "output": rf"{_LAYER}\.self_attn\.o_proj",
    "up": rf"{_LAYER}\.mlp\.((\w*experts?\.)?(gate_|up_)+proj|(shared_expert_)?gate|router)",
    "down": rf"{_LAYER}\.mlp\.(\w*experts?\.)?down_proj",
    "untouched": rf"{_LAYER}\.self_attn\.([qk]_norm|sinks)",
}
_NORMS = {"query": "input", "value": "input", "up": "post_attention"}


class FusedRotation:
    """Call it with a tensor's key and its values. It unties the model's head."""

    def __init__(self, dense: DenseModel, seed: int, device: torch.device) -> None:
        self._dense, self._seed, config = dense, seed, dense.skeleton.config
        if config.model_type not in ROTATING:
            raise _refusal(config.model_type, f"the families that can are {', '.join(ROTATING)}")
        if getattr(config, "clip_qkv", None) is not None:
            raise _refusal(config.model_type, "it clips its values (clip_qkv)")
        self._roles = {key: _role(key, config.model_type) for key in dense.skeleton.state_dict()}
        self._rotation = random_orthogonal(config.hidden_size, seed, device=device)

    def install(self) -> None:
        untie(self._dense.skeleton, "lm_head.weight")
        self._dense.rotate = self

    def __call__(self, key: str, tensor: Tensor) -> Tensor:
        role, found = self._roles[key]
        model = self._dense.skeleton
        if role == "untouched":
            return tensor
        if role == "norm":
            return torch.full_like(tensor, 1 - ROTATING[model.config.model_type].norm_offset)
        owner = model.get_submodule(key.rpartition(".")[0])
        is_bias, is_transposed = key.endswith("bias"), getattr(owner, "is_transposed", False)
        result = torch.empty_like(
            tensor, dtype=torch.promote_types(tensor.dtype, self._dense.dtype)
        )
        source, target = (
            each[..., None] if is_bias else each.mT if is_transposed else each
            for each in (tensor, result)
        )
        if source.ndim == 3:
            pairs = list(zip(source, target, strict=True))
        elif role in ("embedding", "head"):
            pairs = [
                (source[rows], target[rows])
                for rows in row_chunks(len(source), source.shape[1], source.device)
            ]
        else:
            pairs = [(source, target)]
        rotation = self._rotation.to(tensor.device, torch.float64)
        factors = self._norm(role, found, tensor.device)
        for matrix, destination in pairs:
            wide = matrix.double()
            if role in ("output", "down"):
                wide = rotation.T @ wide
            elif not is_bias:
                wide = (wide * factors) @ rotation
            if role == "value" or (role == "output" and not is_bias):
                wide = self._rotate_heads(wide, role, found)
            destination.copy_(wide)
        return result

    def _norm(self, role: str, found: re.Match[str], device: torch.device) -> Tensor | float:
        """The weight of the norm before a layer."""
        if role != "head" and role not in _NORMS:
            return 1.0
        name = "model.norm" if role == "head" else f"{found['layer']}.{_NORMS[role]}_layernorm"
        offset = ROTATING[self._dense.skeleton.config.model_type].norm_offset
        return self._dense.read_plain(f"{name}.weight", device).double() + offset

    def _rotate_heads(self, matrix: Tensor, role: str, found: re.Match[str]) -> Tensor:
        model = self._dense.skeleton
        size = model.get_submodule(f"{found['layer']}.self_attn").head_dim
        seed = self._seed + 1 + int(found["index"])
        rotation = random_orthogonal(size, seed, device="cpu").to(matrix)
        if role == "output":
            return (matrix.unflatten(1, (-1, size)) @ rotation).flatten(1)
        start = len(matrix) - model.config.num_key_value_heads * size  # after any queries and keys
        values = (rotation.T @ matrix[start:].unflatten(0, (-1, size))).flatten(0, 1)
        return torch.cat([matrix[:start], values])


def _role(key: str, family: str) -> tuple[str, re.Match[str]]:
    name = re.sub(r"\.weight$|[._]bias$", "", key)
    for role, pattern in _ROLES.items():
        if found := re.fullmatch(pattern, name):
            return role, found
    raise _refusal(family, f"it has {key}")


def _refusal(family: str, reason: str) -> ValueError:
    return ValueError(
        f"this {family} model cannot take a fused rotation exactly: {reason}. "
        "A block rotation works for every family."
    )
