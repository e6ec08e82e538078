"""Turns a model of vLLM's into ops, as its family's file directs.

A family's file reads transformers' modules, and vLLM has classes of its own for some families and
rewrites transformers' for the rest. So the file reads a twin: transformers' model on the meta
device. The twin gives the structure, and vLLM's module of the same name gives the weights.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from vllm.model_executor.layers.attention import Attention as AttentionLayer
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ...kernels.step import PLAIN, Attention, Branch, Norm, Recurrence, Rope, Router, normalized
from ...runtime import Step
from ...runtime.ops import (
    AddExperts,
    AddModule,
    AddProjection,
    Embed,
    Flow,
    Head,
    Linear,
    Op,
    Project,
)
from ...runtime.ops.flow import rms_norm
from ..families import FAMILIES, UnfusableError
from ..families.modules import gate_of
from ..families.reader import Reader
from .attention import AttendInEngine
from .modules import Apart, dense_part, is_partial, linear, stacks, width_of
from .obstacles import family_of
from .recurrent import RecurInEngine

_OTHER_NAMES = {"self_attn": "attn", "mlp": "block_sparse_moe"}  # in gpt-oss and in Mixtral
_KNOWN_EXTRAS = ("rope", "query_norm", "key_norm", "sinks", "cap", "is_gated")
_KNOWN_OPS = (AddExperts, AddModule, AddProjection, AttendInEngine, Project, RecurInEngine)


class LastNorm(Head):
    """x = every token's normalized stream. vLLM picks the tokens and applies the head itself."""

    def __init__(self, norm: Norm) -> None:
        super().__init__(norm, Linear(nn.Identity()))
        self.apart = []

    def launch(self, flow: Flow) -> None:
        flow.x = normalized(flow.stream)

    def reference(self, flow: Flow) -> None:
        flow.x = rms_norm(flow.hidden, self.norm).to(flow.hidden.dtype)


class EngineReader(Reader):
    """Raises UnfusableError wherever vLLM's model is not what the twin leads it to expect."""

    def __init__(self, model: nn.Module, vllm_config: Any) -> None:
        model_config = vllm_config.model_config
        if not type(model).__module__.startswith("vllm."):
            raise UnfusableError(f"{type(model).__name__} is not vLLM's own class")
        name, config = family_of(model_config), copy.deepcopy(model_config.hf_text_config)
        with torch.device("meta"):
            twin = AutoModelForCausalLM.from_config(
                config, dtype=model_config.dtype, attn_implementation="eager"
            )
        super().__init__(twin.eval(), name, FAMILIES[name].norm_offset)
        self._served: Any = model.get_submodule(
            "language_model" if model_config.is_multimodal_model else ""
        )
        self._is_watched = vllm_config.kv_transfer_config is not None
        self._paths = {module: path for path, module in twin.named_modules()}
        self._taken: set[Tensor] = set()
        device = next(self._served.parameters()).device
        self.decoder.rotary_emb = type(self.decoder.rotary_emb)(config).to(device)

    @property
    def constants(self) -> list[Tensor]:
        """The tensors that the step holds beside the model's."""
        return [each.rope.frequencies for each in self._ropes.values()]

    def step(self) -> Step:
        family = FAMILIES[self._family]
        layers = [family.layer(self, self.own(layer)) for layer in self.decoder.layers]
        for op in (op for layer in layers for op in layer):
            if type(op) not in _KNOWN_OPS:
                raise UnfusableError(f"the op {type(op).__name__} does not run in vLLM")
        embed = Embed(self._served.embed_input_ids, self.dtype, family.ends(self).embedding_factor)
        step = Step(embed, layers, LastNorm(self.norm(self.decoder.norm)))
        self._check_all_taken()
        return step

    def vector(self, module: nn.Module, name: str) -> Tensor:
        theirs = self._find(module)
        self._taken.add(getattr(theirs, name))
        return super().vector(theirs, name)

    def floats(self, module: nn.Module, name: str) -> Tensor:
        """Only vLLM's own kernels read these."""
        self._taken.add(tensor := getattr(self._find(module), name))
        return tensor

    def rope(self, kind: str | None = None) -> Rope:
        rope = super().rope(kind)
        self._ropes[kind].follow(0)
        return rope

    def attention(
        self,
        norm: nn.Module | None,
        module: Any,
        window: int | None = None,
        branch: Branch = PLAIN,
        **extras: Any,
    ) -> list[Op]:
        """The window is that of vLLM's layer, by which vLLM also frees the cache."""
        if unknown := [name for name in extras if name not in _KNOWN_EXTRAS]:
            raise UnfusableError(f"its attention has a `{unknown[0]}`, which does not run in vLLM")
        layer = self._take(module, "attn")
        if type(layer) is not AttentionLayer or layer.head_size != module.head_dim:
            raise UnfusableError(f"vLLM gives it another kind of attention: {layer}")
        extras = extras if "rope" in extras else {"rope": self.rope(), **extras}
        counts = (layer.num_heads, layer.num_kv_heads)  # this rank's
        heads = Attention(*counts, layer.head_size, layer.impl.scale, **extras)
        inputs = self._inputs(module, "qkv_proj", "q_proj", "k_proj", "v_proj")
        wanted = heads.size * ((1 + heads.is_gated) * heads.query_heads + 2 * heads.kv_heads)
        if (width := sum(map(width_of, inputs))) != wanted:
            raise UnfusableError(f"vLLM gives its heads {width} features, not {wanted}")
        return [
            Project(self.norm(norm), *inputs),
            AttendInEngine(heads, layer, self._is_watched),
            AddProjection(self._linear(module, "o_proj"), self.dtype, branch),
        ]

    def recurrent(
        self, norm: nn.Module, module: Any, layers: Sequence[nn.Module], rule: Recurrence
    ) -> list[Op]:
        mixer = self._find(module)
        if getattr(mixer, "qkvz_layout", None) != "flat" or mixer.disable_tp_for_ba_proj:
            raise UnfusableError("vLLM lays out the inputs of its recurrent layers in another way")
        inputs = (self._linear(module, name) for name in ("in_proj_qkvz", "in_proj_ba"))
        return [
            Project(self.norm(norm), *inputs),
            RecurInEngine(mixer),
            AddProjection(self._linear(module, "out_proj"), self.dtype),
        ]

    def mlp(self, norm: nn.Module | None, module: Any, branch: Branch = PLAIN) -> list[Op]:
        activation: Any = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None)
        if not (gate := gate_of(activation)):
            whole = Apart("mlp", self._take(module), is_partial(self._find(module, "down_proj")))
            return [AddModule(self.norm(norm), whole, branch)]
        up = self._inputs(module, "gate_up_proj", "gate_proj", "up_proj")
        down = AddProjection(self._linear(module, "down_proj"), self.dtype, branch)
        return [Project(self.norm(norm), *up, gate=gate), down]

    def mixture(self, norm: nn.Module, module: Any, router_name: str) -> list[Op]:
        block, router = self._take(module), getattr(module, router_name)
        if not type(block).__module__.startswith("vllm."):
            raise UnfusableError("vLLM runs its experts through transformers' code")
        logits, experts = dense_part(self._find(router)), stacks(block.experts)
        if not (logits and experts and logits.data.dtype == self.dtype):
            return [AddModule(self.norm(norm), Apart("experts", block))]
        choice = Router(router.top_k, getattr(router, "norm_topk_prob", True))
        return [AddExperts(self.norm(norm), logits, choice, block.experts, experts)]

    def _inputs(self, module: nn.Module, merged: str, *apart: str) -> list[Linear]:
        names = [merged] if hasattr(self._find(module), merged) else apart
        return [self._linear(module, name) for name in names]

    def _linear(self, module: nn.Module, name: str) -> Linear:
        return linear(name, self._take(module, name))

    def _find(self, module: nn.Module, *below: str) -> Any:
        """vLLM's module in the place of the twin's."""
        found, path = self._served, [*self._paths[module].split("."), *below]
        for name in path:
            found = getattr(
                found, name if hasattr(found, name) else _OTHER_NAMES.get(name, ""), None
            )
            if not isinstance(found, nn.Module):
                raise UnfusableError(f"vLLM's model has no {'.'.join(path)}")
        return found

    def _take(self, module: nn.Module, *below: str) -> Any:
        found = self._find(module, *below)
        self._taken.update(found.parameters())
        return found

    def _check_all_taken(self) -> None:
        """A weight that no op reads stands for something that the step would leave out."""
        for module in self._served.modules():
            if isinstance(module, VocabParallelEmbedding):  # the head is one too
                self._taken.update(module.parameters())
        for name, parameter in self._served.named_parameters():
            if parameter not in self._taken:
                raise UnfusableError(f"no op reads its {name}")
