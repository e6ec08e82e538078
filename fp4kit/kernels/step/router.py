"""A mixture's router: from the residual stream to each token's experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..cuda.arguments import pack
from ..cuda.compiler import Variant
from ..cuda.kernel import ACTIVATIONS
from .dots import dot_rows
from .launch import gpu_of, launch, vector
from .projection import Part
from .residual import Norm, Stream, normalize, normalized

MOST_CHOSEN = 32  # a lane of a warp holds each
_MOST_DOTTED_TOKENS = 8  # beyond which cuBLAS scores them faster


class Router(NamedTuple):
    """Its tensors are [experts], in the model's dtype or in float32."""

    top_k: int
    renormalize: bool  # whether the chosen experts' weights are made to add up to 1
    is_sigmoid: bool = False  # else the weights are a softmax
    correction: Tensor | None = None  # added to the sigmoids, for the choice alone
    groups: int = 1  # each ranks by its best two, and only `top_groups` of them take part
    top_groups: int = 1
    factor: float = 1.0  # on the weights
    scales: Tensor | None = None  # on the weights, for each expert
    norm: Norm | None = None  # of its input, if that is not the experts' own
    input_factor: float = 1.0


class Choice(NamedTuple):
    """All that a kernel needs to choose a token's experts."""

    router: Router
    logits: Tensor  # float32 [tokens, experts], without their bias
    bias: Tensor | None
    shared_logits: Tensor | None  # float32 [tokens, 1], of a shared expert's gate
    dtype: torch.dtype

    @property
    def experts(self) -> int:
        return self.logits.shape[1]

    def fields(self) -> dict[str, object]:
        """Those of a Choice, in moe/choice.cuh."""
        router = self.router
        return {
            "logits": self.logits,
            "bias": vector(self.bias),
            "correction": vector(router.correction),
            "scales": vector(router.scales),
            "stride": self.logits.stride(0),
            "factor": router.factor,
        }

    def macros(self) -> dict[str, object]:
        names = ("top_k", "renormalize", "is_sigmoid", "groups", "top_groups")
        rule = {name: int(getattr(self.router, name)) for name in names}
        return {"activation": ACTIVATIONS[self.dtype], "experts": self.experts, **rule}

    def new_routing(self) -> tuple[Tensor, Tensor]:
        shape = (len(self.logits), self.router.top_k)
        return self.logits.new_empty(shape, dtype=torch.long), self.logits.new_empty(shape)


def score_experts(
    stream: Stream, norm: Norm, logits: Part, router: Router, shared_gate: Tensor | None
) -> tuple[Tensor, Choice]:
    """The stream through `norm`, and the router's logits for it. A shared gate reads the former."""
    assert shared_gate is None or router.norm is None
    hidden, weight = stream.hidden, logits.data
    gates = [] if shared_gate is None else [shared_gate]
    if len(hidden) <= _MOST_DOTTED_TOKENS:
        x = torch.empty_like(hidden)
        matrices = [(weight, router.input_factor), *((gate, 1.0) for gate in gates)]
        both = dot_rows(hidden, matrices, router.norm or norm, Stream(hidden, norm, x))
        scores, shared = both.tensor_split([len(weight)], 1)
    else:
        x = normalized(stream) if stream.norm is norm else normalize(hidden, norm)
        scores = _in_float32(normalize(hidden, router.norm) if router.norm else x, weight)
        scores = scores if router.input_factor == 1 else scores * router.input_factor
        shared = _in_float32(x, gates[0]) if gates else scores
    return x, Choice(router, scores, logits.bias, shared if gates else None, x.dtype)


def choose_experts(choice: Choice) -> tuple[Tensor, Tensor]:
    """Each token's experts, best first, and their float32 weights."""
    chosen, weights = choice.new_routing()
    argument = pack("choose_experts", choice=choice.fields(), chosen=chosen, weights=weights)
    variant = choose_experts_variant(gpu_of(chosen).arch, choice)
    launch(variant, chosen, (len(chosen), 1, 1), 32, argument)
    return chosen, weights


def choose_experts_variant(arch: str, choice: Choice) -> Variant:
    return Variant.of("choose_experts", arch, **choice.macros())


def _in_float32(x: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32:
        return x.float() @ weight.T
    return torch.mm(x, weight.T, out_dtype=torch.float32)
