"""Turns a transformers model's modules into ops, as its family's file directs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.step import PLAIN, Attention, Branch, Norm, Part, Recurrence, Rope, Router
from ...runtime import Step
from ...runtime.ops import (
    AddExperts,
    AddModule,
    AddProjection,
    Attend,
    Embed,
    Head,
    Linear,
    Op,
    Project,
    Recur,
)
from ..layers.hooks import attention_of
from .copies import Cutter, DenseCopy
from .lora import split_lora
from .modules import epsilon_of, gate_of, is_original, is_squared_relu, linear, stacks
from .rope import RopeFollower

_PLAIN_ATTENTION = ("eager", "sdpa", "flash_attention", "flex_attention", "kernels-community/")


class UnfusableError(Exception):
    """Its message is the cause, in words for the user."""


class Ends(NamedTuple):
    embedding_factor: float = 1.0
    logit_factor: float = 1.0
    logit_cap: float | None = None
    restart: int | None = None  # the length at which transformers computes the whole cache anew
    embed: Embed | None = None  # in place of the plain one


class Reading(NamedTuple):
    step: Step
    layers: Sequence[nn.Module]  # those that the step's layers stand for
    ropes: Sequence[RopeFollower]  # to follow before the step runs
    restart: int | None
    copies: Sequence[DenseCopy] = ()  # to follow once in each call
    numbers: Sequence[Tensor] = ()  # tensors whose values the step copied, and so depends on


class Reader:
    """For a text model, or for the text of the family's multimodal class.

    Attributes:
        config: the text's, which is part of `outer_config` in a multimodal class.
        lenders: by type of layer, the op whose keys and values later layers may share.
    """

    def __init__(self, model: Any, family: str, norm_offset: float) -> None:
        if not is_original(model, family):
            raise UnfusableError(f"{type(model).__name__} has been changed or is custom code")
        self._model, self._family, self._norm_offset = model, family, norm_offset
        self.is_multimodal = hasattr(self.own(model.model), "language_model")
        self.decoder = self.own(model.model.language_model if self.is_multimodal else model.model)
        self.config, self.dtype = self.decoder.config, self.decoder.dtype
        self.outer_config = model.config
        self.lenders: dict[str, Attend] = {}
        self._ropes: dict[str | None, RopeFollower] = {}
        self._copies: list[DenseCopy] = []
        self._numbers: list[Tensor] = []

    def read(self, layer_ops: Callable[["Reader", Any], list[Op]], ends: Ends) -> Reading:
        decoder, config = self.decoder, self.config
        if not attention_of(config).startswith(_PLAIN_ATTENTION):
            raise UnfusableError(f"its attention is {attention_of(config)!r}")
        if decoder.training:
            self.refuse("attention_dropout", "resid_pdrop", "router_jitter_noise")
        if not getattr(config, "is_causal", True):
            raise UnfusableError("its config turns `is_causal` off")
        layers = list(decoder.layers[: config.num_hidden_layers])
        head = linear(self._model.lm_head)
        ops = [layer_ops(self, self.own(layer)) for layer in layers]
        if not any(isinstance(op, Attend) for each in ops for op in each):
            raise UnfusableError("none of its layers has attention")
        norm = self.norm(decoder.norm if hasattr(decoder, "norm") else decoder.norm_f)
        step = Step(
            ends.embed or Embed(decoder.get_input_embeddings(), self.dtype, ends.embedding_factor),
            ops,
            Head(norm, head, ends.logit_factor, ends.logit_cap),
        )
        ropes = list(self._ropes.values())
        return Reading(step, layers, ropes, ends.restart, self._copies, self._numbers)

    def refuse(self, *options: str) -> None:
        """Options that no op models."""
        for name in options:
            if getattr(self.config, name, None):
                raise UnfusableError(f"its config sets `{name}`")

    def is_own(self, module: nn.Module) -> bool:
        return is_original(module, self._family)

    def own(self, module: nn.Module) -> Any:
        """The module, whose forward the step replaces."""
        if not self.is_own(module):
            name = type(module).__name__
            raise UnfusableError(f"a {name} runs other code than {self._family}'s own")
        return module

    def vector(self, module: nn.Module, name: str) -> Tensor:
        vector = getattr(module, name)
        if vector.dtype != self.dtype or not vector.is_contiguous() or vector.data_ptr() % 16:
            raise UnfusableError(f"a {type(module).__name__} holds no aligned {self.dtype} {name}")
        return vector

    def floats(self, module: nn.Module, name: str) -> Tensor:
        """A tensor that the kernels take in float32 too."""
        tensor = getattr(module, name)
        if tensor.dtype == torch.float32 and tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
            return tensor
        return self.vector(module, name)

    def number(self, module: nn.Module, name: str) -> float:
        """The value of a tensor, [1], that the kernels take as a number."""
        self._numbers.append(getattr(module, name))
        return float(self._numbers[-1])

    def filters(self, convolution: nn.Module) -> tuple[Tensor, Tensor | None]:
        """A depthwise convolution's, [channels, taps], and its bias."""
        if type(convolution) is not nn.Conv1d:
            raise UnfusableError(f"a convolution is a {type(convolution).__name__}")
        bias = None if convolution.bias is None else self.floats(convolution, "bias")
        return self.floats(convolution, "weight").detach()[:, 0], bias

    def matrices(self, module: nn.Module, name: str, cut: Cutter | None = None) -> Sequence[Tensor]:
        """A linear layer as a dense matrix, or as the parts that `cut` makes of that."""
        layer = linear(getattr(module, name))
        if layer.part is None or layer.part.bias is not None:
            raise UnfusableError(f"a {name} does more than multiply by a matrix")
        if type(getattr(module, name)) is nn.Linear and not cut:
            return [self.floats(getattr(module, name), "weight")]
        self._copies.append(DenseCopy(layer, self.dtype, cut))
        return self._copies[-1].parts

    def router(self, module: nn.Module) -> tuple[Any, Part] | None:
        """The router and its matrix, if it is the family's own. peft may have put a LoRA on it."""
        router, adapter = split_lora(module, "ParamWrapper") or (module, None)
        if not self.is_own(router) or (adapter and module.parameter_name != "weight"):
            return None
        weight = self.floats(router, "weight")
        if adapter:
            layer = Linear(module, Part(weight, adapter=adapter))
            self._copies.append(DenseCopy(layer, weight.dtype))
            (weight,) = self._copies[-1].parts
        return router, Part(weight, getattr(router, "bias", None))

    def norm(self, module: Any) -> Norm:
        """With no module, one that leaves the stream as it is."""
        if module is None:
            with torch.inference_mode(False):
                ones = torch.ones(self.config.hidden_size, device=self.decoder.device)
                return Norm(ones.to(self.dtype), None)
        return Norm(self.vector(self.own(module), "weight"), epsilon_of(module), self._norm_offset)

    def head_norms(self, attention: Any) -> dict[str, Any]:
        """Fields of Attention."""
        return {"query_norm": self.norm(attention.q_norm), "key_norm": self.norm(attention.k_norm)}

    def window(self, attention: Any) -> int | None:
        """transformers masks by the config, and tells its kernels the module's window."""
        kinds = getattr(self.config, "layer_types", None)
        slides = not kinds or kinds[self.own(attention).layer_idx] == "sliding_attention"
        window = getattr(attention, "sliding_window", None)
        if window != (self.config.sliding_window if slides else None):
            raise UnfusableError("its config's `sliding_window` is not that of its layers")
        return window

    def rope(self, kind: str | None = None) -> Rope:
        if kind not in self._ropes:
            self._ropes[kind] = RopeFollower(self.own(self.decoder.rotary_emb), kind)
        return self._ropes[kind].rope

    def attention(
        self,
        norm: nn.Module | None,
        module: Any,
        window: int | None = None,
        branch: Branch = PLAIN,
        **extras: Any,
    ) -> list[Op]:
        """`extras` are fields of Attention, or Attend's `spanning_norms`."""
        spanning_norms = extras.pop("spanning_norms", None)
        counts = (self.config.num_attention_heads, self.config.num_key_value_heads)
        extras = extras if "rope" in extras else {"rope": self.rope(), **extras}
        heads = Attention(*counts, self.own(module).head_dim, module.scaling, **extras)
        return [
            Project(self.norm(norm), *_inputs(module, "qkv_proj", "q_proj", "k_proj", "v_proj")),
            Attend(heads, window, spanning_norms=spanning_norms),
            AddProjection(linear(module.o_proj), self.dtype, branch),
        ]

    def recurrent(
        self, norm: nn.Module, module: Any, layers: Sequence[nn.Module], rule: Recurrence
    ) -> list[Op]:
        """`layers` are those of the mixer that read the stream."""
        last = AddProjection(linear(module.out_proj), self.dtype)
        return [Project(self.norm(norm), *map(linear, layers)), Recur(rule), last]

    def mlp(self, norm: nn.Module | None, module: Any, branch: Branch = PLAIN) -> list[Op]:
        if not (up := self.first_half(norm, module)):
            return [AddModule(self.norm(norm), module, branch)]
        return [up, AddProjection(linear(module.down_proj), self.dtype, branch)]

    def first_half(self, norm: nn.Module | None, mlp: Any) -> Project | None:
        """All of an MLP but its `down_proj`, if an op can stand for that."""
        activation: Any = getattr(mlp, "act_fn", None) or getattr(mlp, "activation_fn", None)
        is_gated = hasattr(mlp, "gate_proj") or hasattr(mlp, "gate_up_proj")
        if self.is_own(mlp) and is_gated and (gate := gate_of(activation)):
            layers = _inputs(mlp, "gate_up_proj", "gate_proj", "up_proj")
            return Project(self.norm(norm), *layers, gate=gate)
        if self.is_own(mlp) and not is_gated and is_squared_relu(activation):
            return Project(self.norm(norm), linear(mlp.up_proj), squared_relu=True)
        return None

    def mixture(self, norm: nn.Module, module: Any, router_name: str) -> list[Op]:
        if not (self.is_own(module) and (found := self.router(getattr(module, router_name)))):
            return [AddModule(self.norm(norm), module)]
        (router, logits), experts = found, module.experts
        choice = Router(router.top_k, getattr(router, "norm_topk_prob", True))
        return [AddExperts(self.norm(norm), logits, choice, experts, stacks(experts))]


def _inputs(module: nn.Module, merged: str, *apart: str) -> list[Linear]:
    names = [merged] if hasattr(module, merged) else apart
    return [linear(getattr(module, name)) for name in names]
