"""Turns a model of vLLM's into ops, as its family's file directs.

A family's file reads transformers' modules, and vLLM has classes of its own for some families and
rewrites transformers' for the rest. So the file reads a twin: transformers' model on the meta
device. The twin gives the structure, and vLLM's module of the same name gives the weights.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from vllm.model_executor.layers.attention import Attention as AttentionLayer
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ...kernels.step import PLAIN, Attention, Branch, Rope, Router
from ...runtime import Step
from ...runtime.ops import AddExperts, AddModule, AddProjection, Embed, Linear, Op, Project
from ..families import FAMILIES, UnfusableError
from ..families.modules import gate_of
from ..families.reader import Reader
from .modules import Apart, dense_part, linear, stacks
from .obstacles import family_of
from .ops import NORMED_HEAD_SIZES, AttendInEngine, LastNorm, rope_table

_OTHER_NAMES = {"self_attn": "attn", "mlp": "block_sparse_moe"}  # in gpt-oss and in Mixtral
_KNOWN_EXTRAS = ("rope", "query_norm", "key_norm", "sinks", "cap")
_KNOWN_OPS = (AddExperts, AddModule, AddProjection, AttendInEngine, Project)


class EngineReader(Reader):
    """Raises UnfusableError wherever vLLM's model is not what the twin leads it to expect."""

    def __init__(self, model: nn.Module, model_config: Any) -> None:
        if not type(model).__module__.startswith("vllm."):
            raise UnfusableError(f"{type(model).__name__} is not vLLM's own class")
        name, config = family_of(model_config), copy.deepcopy(model_config.hf_config)
        with torch.device("meta"):
            twin = AutoModelForCausalLM.from_config(
                config, dtype=model_config.dtype, attn_implementation="eager"
            )
        super().__init__(twin.eval(), name, FAMILIES[name].norm_offset)
        self._served: Any = model
        self._device, self._length = next(model.parameters()).device, model_config.max_model_len
        self._paths = {module: path for path, module in twin.named_modules()}
        self._tables: dict[Tensor, Tensor] = {}  # by the rope's frequencies
        self._taken: set[Tensor] = set()
        self.decoder.rotary_emb = type(self.decoder.rotary_emb)(config).to(self._device)

    @property
    def constants(self) -> list[Tensor]:
        """The tensors that the step holds beside the model's."""
        return [*self._tables, *self._tables.values()]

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

    def rope(self, kind: str | None = None) -> Rope:
        rope = super().rope(kind)
        if rope.frequencies not in self._tables:
            self._ropes[kind].follow(0)
            self._tables[rope.frequencies] = rope_table(rope, self._length)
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
        can_norm = heads.size in NORMED_HEAD_SIZES and heads.rope is not None
        if heads.query_norm and self._device.type == "cuda" and not can_norm:
            raise UnfusableError(f"vLLM has no kernel for the norm of its heads of {heads.size}")
        table = self._tables[heads.rope.frequencies] if heads.rope else None
        inputs = self._inputs(module, "qkv_proj", "q_proj", "k_proj", "v_proj")
        return [
            Project(self.norm(norm), *inputs),
            AttendInEngine(heads, layer, table),
            AddProjection(self._linear(module, "o_proj"), self.dtype, branch),
        ]

    def mlp(self, norm: nn.Module | None, module: Any, branch: Branch = PLAIN) -> list[Op]:
        activation: Any = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None)
        if not (gate := gate_of(activation)):
            return [AddModule(self.norm(norm), Apart("mlp", self._take(module)), branch)]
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
