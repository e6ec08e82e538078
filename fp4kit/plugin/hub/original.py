"""What a saved model takes from the checkpoint that it came from: names, and unbuilt tensors."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from ...checkpoints.store import Header, TensorStore
from ..layers import guard
from .heads import is_saved_class
from .private import KeyNames, is_ignorable
from .sources import expert_of
from .unbuilt import Unbuilt

# The model's key without its prefix; and of a tensor that is converted, which part of that it is.
KeyPlace = tuple[str, str | None, int | None]
_ATTRIBUTE = "_fp4kit_original"

guard.install()  # at import, so that an unpickled model finds it too


@dataclass
class Original:
    """transformers can reverse its renamings, but not always to the names that it read.

    Attributes:
        keys: the checkpoint's name for what went to each place.
    """

    keys: dict[KeyPlace, str] = field(default_factory=dict)
    unbuilt: Unbuilt = field(default_factory=Unbuilt)

    @property
    def lost(self) -> Sequence[str]:
        return self.unbuilt.lost

    @classmethod
    def read(cls, model: Any, files: Sequence[str | Path]) -> Self:
        """Empty for pickles, and for a model of another class than the checkpoint's."""
        if not is_saved_class(model) or any(Path(file).suffix != ".safetensors" for file in files):
            return cls()
        store, names = TensorStore(files), KeyNames.of_family(model)
        keys = _keys_by_place(store.headers, names)
        unbuilt = _unbuilt(model, store.headers, names)
        config = getattr(getattr(model.config, "quantization_config", None), "stored", None)
        return cls(keys, Unbuilt.of(store, unbuilt, config))

    @classmethod
    def of(cls, model: Any) -> "Original":
        return vars(model).get(_ATTRIBUTE) or cls()

    def attach_to(self, model: Any) -> None:
        vars(model)[_ATTRIBUTE] = self
        if self.unbuilt or self.lost:
            model.register_state_dict_post_hook(_save_to_state_dict)

    def key_of(self, parameter: str, names: KeyNames) -> str | None:
        """The checkpoint's name for a tensor of the model, if it held that unconverted."""
        return self.keys.get((names.without_prefix(parameter), None, None))

    def respell(self, key: str, names: KeyNames) -> str:
        """From any name under which transformers would load a tensor to the checkpoint's."""
        return self.keys.get(_place(key, names), key) if self.keys else key


def _save_to_state_dict(model: Any, state: dict[str, Tensor], *_: Any) -> None:
    """A model without FP4 layers is saved by transformers, which knows only what it built."""
    if guard.is_saving():
        unbuilt = Original.of(model).unbuilt
        state.update(unbuilt.dense(model.dtype, with_fp4=True))
        if unbuilt.lost:
            warnings.warn(
                f"fp4kit: this checkpoint lacks {min(unbuilt.lost)} and its like", stacklevel=1
            )


def _place(key: str, names: KeyNames) -> KeyPlace:
    renamed, pattern = names.convert(key)
    expert = expert_of(key.removesuffix(".weight"))
    return names.without_prefix(renamed), pattern, expert.number if pattern and expert else None


def _keys_by_place(headers: Mapping[str, Header], names: KeyNames) -> dict[KeyPlace, str]:
    found = defaultdict(list)
    for stored, header in sorted(headers.items()):
        if len(header.shape) == 3 and ".experts." in stored:
            return {}  # stacks are saved under the family's names, and the rest must match them
        if not stored.endswith(("_scale_2", "_global_scale", ".weight_scale", ".input_scale")):
            key = stored.removesuffix("_packed") if stored.endswith(".weight_packed") else stored
            found[_place(key, names)].append(key)
    return {place: keys[0] for place, keys in found.items() if len(keys) == 1}


def _unbuilt(model: Any, keys: Iterable[str], names: KeyNames) -> list[str]:
    """Not spare tensors of a layer that is built: engines may merge those with packed ones."""
    built = {names.without_prefix(name) for name, _ in model.named_modules(remove_duplicate=False)}
    layers = {name for name in built if name.rpartition(".")[2].isdigit()}

    def is_unbuilt(key: str) -> bool:
        owner = names.without_prefix(key).rpartition(".")[0]
        holders = itertools.accumulate(owner.split("."), "{}.{}".format)
        return owner not in built and layers.isdisjoint(holders) and is_ignorable(model, key)

    return [key for key in keys if is_unbuilt(names.rename(key)[0])]
