"""Finds a model's linear layers, and decides what becomes of each before any is touched."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from ..formats import get_format
from .layers import FP4Linear
from .selection import Choice, Selection

# vLLM merges the layers of each group, and keeps one global scale for them all.
_MERGED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
# These compute with their children's weights instead of calling them.
_WEIGHT_READERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


@dataclass(frozen=True)
class Step:
    names: list[str]  # more than one if several parents share the layer
    choice: Choice

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def scale_group(self) -> str:
        """The same for all layers that must share a global scale."""
        parent, dot, last = self.name.rpartition(".")
        return parent + dot + next((group[0] for group in _MERGED if last in group), last)


def is_conv1d(module: nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D  # slow to import, so not at the top

    return isinstance(module, Conv1D)


def dense_matrix(module: nn.Module) -> Tensor:
    """A dense layer's weight as [N, K]."""
    weight = module.get_parameter("weight")
    return weight.T if is_conv1d(module) else weight


def names_of_linear_layers(model: nn.Module) -> Iterator[list[str]]:
    """All the names of each layer. Holding no layer lets each be freed as it is replaced."""
    found = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) or is_conv1d(module):
            found[id(module)].append(name)
    return iter(found.values())


def make_plan(model: nn.Module, selection: Selection) -> list[Step]:
    selection.warn_of_unused_patterns(model)
    return [
        Step(names, _choose(model, names, selection)) for names in names_of_linear_layers(model)
    ]


def _choose(model: nn.Module, names: list[str], selection: Selection) -> Choice:
    module = model.get_submodule(names[0])
    if isinstance(module, FP4Linear):
        return Choice(None, f"already {module.format}")
    choices = [selection.choose(model, name) for name in names]
    if skipped := next((choice for choice in choices if choice.format is None), None):
        return skipped
    if len({choice.format for choice in choices}) > 1:
        raise ValueError(f"{' and '.join(names)} are one layer, but were given different formats")
    obstacle = next(filter(None, (_obstacle(model, name, choices[0]) for name in names)), None)
    return Choice(None, obstacle) if obstacle else choices[0]


def _obstacle(model: nn.Module, name: str, choice: Choice) -> str | None:
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    if any(part.startswith("lora_") for part in name.split(".")):
        return "an adapter"
    if isinstance(parent, _WEIGHT_READERS):
        return f"{type(parent).__name__} reads its weight directly"
    if type(module).forward.__qualname__ not in ("Linear.forward", "Conv1D.forward") or (
        isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward
    ):
        return f"{type(module).__name__} has a forward of its own"
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.element_size() < 2 or weight.numel() == 0:
        return "its weight is not a plain float matrix"
    columns, format = dense_matrix(module).shape[1], get_format(choice.format or "")
    if columns % format.block_size:
        return f"K = {columns} is not a multiple of {format.name}'s block of {format.block_size}"
    return None
