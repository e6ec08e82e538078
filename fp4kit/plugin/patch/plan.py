"""Finds a model's linear layers, and decides what becomes of each before any is touched."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from ...formats import Format, get_format
from ..layers import dense_experts
from ..layers.build import is_conv1d, weight_names
from ..layers.experts import FP4Experts
from ..layers.linear import FP4Linear
from ..parallel.exchange import is_split
from .lazy import LazyParameter
from .selection import FormatChoice, Selection
from .subclass import own_class

# Engines merge the layers of each group, and keep one global scale for them all. A layer is in the
# first group that names it and whose first member is beside it.
_MERGED = (
    ("g_a_proj", "q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"),  # Kimi's delta attention
    ("k_proj", "q_proj", "v_proj"),
    ("query", "key", "value"),
    ("wk", "wq", "wv", "weights_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
    ("gate_proj", "up_proj", "kv_proj"),  # the last in DeepSeek-V4's compressor
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("c_fc_0", "c_fc_1"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
# Their own forward is still just a product and a bias.
_PLAIN_PRODUCTS = ("Conv1D", "FalconLinear")
# These compute with their children's weights instead of calling them.
_WEIGHT_READERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
# And these with one child's, as Mamba's mixers do with dt_proj's.
_READ_CHILD = {"RwkvSelfAttention": "output", "RwkvFeedForward": "value"}


@dataclass(frozen=True)
class PlanStep:
    """What is to become of one layer."""

    names: list[str]  # more than one if several parents share the layer
    choice: FormatChoice
    scale_group: str  # the same for all layers that must share a global scale

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def spec(self) -> Format:
        """For a layer that is to be quantized."""
        assert self.choice.format
        return get_format(self.choice.format)


def is_layer(module: nn.Module) -> bool:
    """Whether it is of a kind that fp4kit packs, or one that it has packed."""
    is_experts = isinstance(module, FP4Experts) or dense_experts.is_dense_experts(module)
    return is_experts or isinstance(module, nn.Linear) or is_conv1d(module)


def dense_matrices(module: nn.Module) -> list[Tensor]:
    """A dense layer's weight as [N, K], or experts' as [E, N, K]."""
    if dense_experts.is_dense_experts(module):
        weights = map(module.get_parameter, dense_experts.projection_names(module))
        return [weight.mT if module.is_transposed else weight for weight in weights]
    weight = module.get_parameter("weight")
    return [weight.T if is_conv1d(module) else weight]


def names_of_layers(model: nn.Module) -> Iterator[list[str]]:
    """All the names of each layer. Holding no layer lets each be freed as it is replaced."""
    found = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if is_layer(module):
            found[id(module)].append(name)
    return iter(found.values())


def make_plan(model: nn.Module, selection: Selection) -> list[PlanStep]:
    layers = list(names_of_layers(model))
    selection.warn_of_unused_patterns(model, [name for names in layers for name in names])
    selection.warn_of_missed_experts(
        [name for name, module in model.named_modules() if dense_experts.is_dense_experts(module)]
    )
    steps = [
        PlanStep(names, _choose(model, names, selection), _scale_group(model, names[0]))
        for names in layers
    ]
    for name, module in model.named_modules():
        is_stack = any(parameter.ndim == 3 for parameter in module.parameters(recurse=False))
        if is_stack and "expert" in name.rpartition(".")[2] and not is_layer(module):
            steps.append(
                PlanStep([name], FormatChoice(None, "experts with an interface of their own"), name)
            )
    return steps


def _scale_group(model: nn.Module, name: str) -> str:
    # To engines, what transformers keeps in a forget gate belongs to the attention around it.
    parent, dot, last = name.replace(".forget_gate.", ".").rpartition(".")
    siblings = dict(model.get_submodule(parent).named_children())
    leaders = (group[0] for group in _MERGED if last in group and group[0] in siblings)
    return parent + dot + next(leaders, last)


def _choose(model: nn.Module, names: list[str], selection: Selection) -> FormatChoice:
    module = model.get_submodule(names[0])
    if isinstance(module, FP4Linear | FP4Experts):
        return FormatChoice(None, f"already {module.format}")
    choices = [selection.choose(model, name) for name in names]
    if skipped := next((choice for choice in choices if choice.format is None), None):
        return skipped
    if len({choice.format for choice in choices}) > 1:
        raise ValueError(f"{' and '.join(names)} are one layer, but were given different formats")
    if is_split(module):
        raise ValueError(
            f"{names[0]} is split over several ranks, so it cannot be quantized in place. Use "
            "fp4kit.load(name, format=..., tp_plan='auto'), or leave it dense with skip=[...]."
        )
    reason = next(filter(None, (obstacle(model, name) for name in names)), None)
    if reason:
        return FormatChoice(None, reason)
    format = get_format(choices[0].format or "")
    is_fp8 = any(isinstance(each, LazyParameter) for each in module.parameters(recurse=False))
    if is_fp8 and format.code_bits == 8:
        return FormatChoice(None, "already FP8")
    misfit = next(filter(None, map(format.misfit, _input_sizes(module))), None)
    return FormatChoice(None, misfit) if misfit else choices[0]


def _input_sizes(module: nn.Module) -> list[int]:
    if dense_experts.is_dense_experts(module):
        return [dense_experts.projection_shape(module, name)[2] for name in weight_names(module)]
    return [module.get_parameter("weight").shape[0 if is_conv1d(module) else 1]]


def obstacle(model: nn.Module, name: str) -> str | None:
    """Why a packed module could not take this one's place, if it could not."""
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    if not is_layer(module):
        return f"it is a {type(module).__name__}"
    if any(part.startswith("lora_") for part in name.split(".")):
        return "an adapter"
    read_child = _READ_CHILD.get(type(parent).__name__, "dt_proj")
    if isinstance(parent, _WEIGHT_READERS) or name.endswith(f".{read_child}"):
        return f"{type(parent).__name__} reads its weight directly"
    if dense_experts.is_dense_experts(module):
        if part := dense_experts.unsupported_part(module):
            return f"the experts also hold {part}"
    elif (
        own_class(module).forward is not nn.Linear.forward
        and type(module).__name__ not in _PLAIN_PRODUCTS
    ):
        return f"{type(module).__name__} has a forward of its own"
    for weight in map(module._parameters.get, weight_names(module)):
        is_plain = type(weight) in (nn.Parameter, LazyParameter)
        if weight is None or not is_plain or weight.dtype.itemsize < 2 or weight.numel() == 0:
            return "its weight is not a plain float matrix"
    return None


Step = PlanStep  # its name in 0.2.0
