"""Layers of a DynamicCache whose recurrent state lies in the runtime's one tensor.

Like a paged layer, one turns back into a plain layer as soon as its states are touched.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from ....runtime import Step
from ....runtime.ops import Recur
from .lazy import LazyLayer, layers_of, on_demand

_NAMES = ("recurrent_states", "conv_states")
_FLAGS = ("is_conv_states_initialized", "is_recurrent_states_initialized", "has_previous_state")


class _HeldState(NamedTuple):
    state: Tensor
    op: Recur  # which knows the layer's part of it
    length: int


class RecurrentLayer(LinearAttentionLayer, LazyLayer):
    plain = LinearAttentionLayer
    held: _HeldState
    recurrent_states, conv_states = on_demand("recurrent_states"), on_demand("conv_states")
    cumulative_length_linear = on_demand("cumulative_length_linear")  # 5.17 counts no tokens

    def get_seq_length(self) -> Any:
        return self.held.length

    def _plain_state(self) -> dict[str, Any]:
        plain, (state, op, length) = dict(vars(self)), self.held
        views = _views(op, state)
        with torch.inference_mode(False):  # a forward writes these in place, in either mode
            for name, view, dtype in zip(_NAMES, views, (state.dtype, self.dtype), strict=True):
                plain[name] = {0: view.new_empty(view.shape, dtype=dtype).copy_(view)}
            if "cumulative_length_linear" in plain:
                plain["cumulative_length_linear"] = torch.full((), length, device=state.device)
        del plain["held"]
        return plain


def suits(layers: Sequence[Any], step: Step) -> bool:
    found = layers_of(step.recurrences, layers, step)
    return len(found) == len(step.recurrences) and all(
        type(each) in (RecurrentLayer, LinearAttentionLayer) and each.number_of_states == 1
        for each in found
    )


def take_up(layers: Sequence[Any], step: Step, shape: tuple[int, int]) -> Tensor | None:
    """The state that the layers hold. No step writes to it, so they lose nothing."""
    pairs = list(zip(step.recurrences, layers_of(step.recurrences, layers, step), strict=True))
    if not pairs:
        return None
    if all(isinstance(layer, RecurrentLayer) for _, layer in pairs):
        state = pairs[0][1].held.state
        are_in_place = (layer.held.state is state and layer.held.op is op for op, layer in pairs)
        if state.shape == shape and all(are_in_place):
            return state
    with torch.inference_mode(False):
        state = torch.zeros(shape, dtype=torch.float32, device=step.device)
    for op, layer in pairs:
        for name, view in zip(_NAMES, _views(op, state), strict=True):
            held = getattr(layer, name)[0]
            if (found := held if held is None else list(held.shape)) != list(view.shape):
                raise ValueError(
                    f"the cache holds {name} of shape {found}, but this model and batch need "
                    f"{list(view.shape)}"
                )
            view.copy_(held)
    return state


def hand_over(layers: Sequence[Any], step: Step, state: Tensor, length: int) -> None:
    """Leaves the layers as if they had come to this state themselves."""
    for op, layer in zip(step.recurrences, layers_of(step.recurrences, layers, step), strict=True):
        vars(layer).update(
            {name: {0: None} for name in _NAMES} | {name: {0: True} for name in _FLAGS},
            conv_kernel_size={0: op.rule.filters.shape[1]},
            dtype=step.dtype,
            device=step.device,
            held=_HeldState(state, op, length),
        )
        layer.__class__ = RecurrentLayer


def _views(op: Recur, state: Tensor) -> tuple[Tensor, Tensor]:
    """As transformers lays them out: its delta rule has the keys' features first."""
    matrices, tails = op.state_in(state)
    return matrices.mT if op.rule.inputs.strengths else matrices, tails
