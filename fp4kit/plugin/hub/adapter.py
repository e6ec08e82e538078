"""A peft adapter's folder: its base model, and putting the adapter on that."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from ...checkpoints import folder
from ...checkpoints.schema import AdapterSettings
from ...checkpoints.scheme import Json
from ...checkpoints.store import Header, headers_of
from ..patch.selection import HEADS
from .adapter_head import take_head
from .adapter_patterns import spell_out_patterns
from .finite import check_finite

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_UNROTATED = "not rotated"
# By task_type: transformers' table of the classes with such a head.
_TASKS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}


def _in_base(key: str) -> str:
    return key.removeprefix("base_model.model.").replace(".base_layer.", ".")


def _basis_of(checkpoint: str, revision: str | None) -> str:
    """That of its residual stream, in words."""
    recipe = folder.reported_recipe(checkpoint, revision=revision)
    if recipe.get("rotate") != "fused":
        return _UNROTATED
    return f"rotated by --rotate fused with seed {recipe.get('seed')}"


def attach_adapter(model: Any, folder: str | PathLike[str], revision: str | None = None) -> Any:
    """Puts the peft adapter in a folder, or on the hub, on a transformers model. In place.

    `revision` is the one that the model was loaded from.
    """
    adapter = Adapter.read(os.path.expanduser(folder), {})
    adapter.check_basis(model.name_or_path, revision)
    adapter.attach_to(model)
    return model


def find_adapter(source: str, **hub: Any) -> "Adapter | None":
    """None for a model's folder. transformers itself loads an adapter that lies beside a model."""
    if not folder.find_file(source, folder.ADAPTER, **hub):
        return None
    is_model = folder.find_file(source, folder.CONFIG, **hub) and folder.find_weights(source, **hub)
    return None if is_model else Adapter.read(os.path.expanduser(source), hub)


@dataclass(frozen=True)
class Adapter:
    source: str
    hub: dict[str, Any]
    path: Path  # the file that holds its config
    settings: Json
    headers: Mapping[str, Header]  # by the names that the tensors have in the base model

    @classmethod
    def read(cls, source: str, hub: dict[str, Any]) -> "Adapter":
        if not (path := folder.find_file(source, folder.ADAPTER, **hub)):
            raise FileNotFoundError(f"{source} is no adapter: it has no {folder.ADAPTER}")
        settings = folder.read_json(path)
        files = (folder.find_file(source, name, **hub) for name in _WEIGHTS)
        if not (weights := next(filter(None, files), None)):
            raise FileNotFoundError(f"{source} has {folder.ADAPTER}, but no {_WEIGHTS[0]}")
        AdapterSettings.read(settings, str(path))
        headers = {_in_base(key): header for key, header in headers_of([weights]).items()}
        return cls(source, hub, path, settings, headers)

    @property
    def kind(self) -> str:
        return str(self.settings.get("peft_type"))

    def find_base(self, hub: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Its name, and the arguments that fetch it. The caller's revision was the adapter's."""
        name = self.settings.get("base_model_name_or_path")
        hub = {key: value for key, value in hub.items() if key != "subfolder"}
        hub["revision"] = self.settings.get("revision")
        if not isinstance(name, str) or not name:
            raise ValueError(
                f"{self.path}: base_model_name_or_path must name a model, not {name!r}"
            )
        try:
            folder.find_config(name, **hub)
        except OSError as error:
            raise FileNotFoundError(
                f"{self.path}: base_model_name_or_path must say where the model is now: {error}. "
                "A relative path counts from the working folder. The commands also take the model "
                f"itself, with --adapter {self.source}"
            ) from None
        return os.path.expanduser(name), hub

    def check_basis(self, checkpoint: str, revision: str | None = None) -> None:
        """Across a fused rotation an adapter still fits, but what it learned is lost."""
        base, pinned = self.settings.get("base_model_name_or_path"), self.settings.get("revision")
        if not checkpoint or (checkpoint, revision) == (base, pinned):
            return
        try:
            trained = _basis_of(self.find_base({})[0], pinned)
            is_certain = bool(pinned) or base != checkpoint  # peft notes a revision only if told
        except (OSError, ValueError):
            trained, is_certain = _UNROTATED, False
        if (given := _basis_of(checkpoint, revision)) == trained:
            return
        name = folder.label(checkpoint, revision)
        if is_certain:
            raise ValueError(
                f"{self.source} was trained on {folder.label(base, pinned)}, which is {trained}. "
                f"It would be noise on {name}, which is {given}. Serve it on its own base. To "
                "merge an adapter, train it on an unrotated checkpoint, and rotate when you merge."
            )
        warnings.warn(
            f"fp4kit: {name} is {given}, so {self.source} suits it only if it was trained on that "
            "checkpoint",
            stacklevel=1,
        )

    def holds(self, key: str) -> bool:
        return key in self.headers

    def task_class(self, config: Any) -> Any:
        """The class that the adapter was trained in, if not the base's own. Sizes its head too."""
        import transformers

        table = _TASKS.get(str(self.settings.get("task_type")))
        kind = table and getattr(transformers, table).get(type(config), None)
        if not isinstance(kind, type) or config.architectures == [kind.__name__]:
            return None
        for name in (f"{head}{last}.weight" for head in HEADS[2:] for last in ("", ".out_proj")):
            if self.holds(name):
                config.num_labels = self.headers[name].shape[0]
        return kind

    def attach_to(self, model: Any) -> None:
        if not find_spec("peft"):
            raise ValueError(f"{self.source} is an adapter, which needs peft: pip install peft")
        import peft

        if self.kind not in list(peft.PeftType):
            raise ValueError(f"{self.path}: peft_type is {self.kind!r}, which peft does not know")
        old_rows = self._resize_vocabulary(model)
        with folder.as_plain_utf8(self.source, self.hub.get("subfolder")) as source:
            try:
                config = peft.PeftConfig.from_pretrained(source, **self.hub)
                weights = _without_repeats(peft.load_peft_weights(source, "cpu", **self.hub))
                take_head(model, weights, getattr(config, "modules_to_save", None) or (), old_rows)
                forms = spell_out_patterns(config, self._names_in(model))
                info = model.load_adapter(peft_config=config, adapter_state_dict=dict(weights))
                _load_the_rest(model, info, weights)
            except (ValueError, TypeError, KeyError, RuntimeError) as error:
                raise ValueError(f"{self.path} does not fit the model: {error}") from error
        for attached in model.peft_config.values():
            for field, (pattern, spelled_out) in forms.items():
                if getattr(attached, field, None) == spelled_out:
                    setattr(attached, field, pattern)  # for when it is saved again
        if info.missing_keys:
            raise ValueError(f"the adapter in {self.source} lacks {min(info.missing_keys)}")
        if info.unexpected_keys:
            raise ValueError(
                f"the model has no place for {min(info.unexpected_keys)}, of the adapter in "
                f"{self.source}"
            )
        check_finite(model, self.source)

    def _names_in(self, model: Any) -> set[str]:
        """All that peft may hold against a pattern."""
        names = {name for name, _ in (*model.named_modules(), *model.named_parameters())}
        return names | {key.partition(".lora_")[0] for key in self.headers}

    def _resize_vocabulary(self, model: Any) -> int:
        """To the embedding that peft saves when tokens were added. Returns the size before."""
        embedding = model.get_input_embeddings()
        name = next(name for name, module in model.named_modules() if module is embedding)
        stored, rows = self.headers.get(f"{name}.weight"), embedding.weight.shape[0]
        if stored and stored.shape[0] != rows:
            model.resize_token_embeddings(stored.shape[0], mean_resizing=False)
        return rows


def _without_repeats(weights: dict[str, Any]) -> dict[str, Any]:
    """With added tokens, peft writes an embedding in `modules_to_save` under a second name too."""
    return {key.replace(".modules_to_save.", "."): each for key, each in weights.items()}


def _load_the_rest(model: Any, info: Any, weights: dict[str, Any]) -> None:
    """transformers passes over DoRA's magnitudes, and 5.17 over `modules_to_save`."""
    stored = {_in_base(key): each for key, each in weights.items()}
    for key in sorted(info.missing_keys):
        name = key.replace(".modules_to_save.default", "").removesuffix(".default.weight")
        if name in stored:
            model.load_state_dict({key: stored[name]}, strict=False)
            info.missing_keys.discard(key)
            info.unexpected_keys -= {name, f"{name}.default"}
