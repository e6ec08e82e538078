"""The weights of a dense checkpoint, which stay on disk until each is asked for."""

import functools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from ...checkpoints import folder
from ...checkpoints.layer import FLOATS, StoredLayer
from ...checkpoints.reader import READERS, Checkpoint, has_fp4
from ...checkpoints.store import TensorStore
from ...plugin.hub import private
from ...plugin.hub.load import model_class, read_config
from ...plugin.hub.original import Original
from ...plugin.hub.quantizer import FP4Config
from ...plugin.hub.sources import Source, check_source, find_sources, parts_of
from ...plugin.layers import dense_experts
from ...plugin.layers.surgery import untie
from ..origin import StoredOrigin
from ..report import reported_source
from .mapped import MappedStore

TensorReader = Callable[[torch.device], Tensor]
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_STORED_DTYPES = {"BF16": "bfloat16", "F16": "float16"}
_ADAPTER_FILES = (folder.ADAPTER, "adapter_model.safetensors", "adapter_model.bin")
# Tables and masks that older checkpoints hold, and that models now compute.
_COMPUTED = r"(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$"


class StoredWeights:
    """Building it reads the config, and `open` the headers of the weights."""

    def __init__(self, origin: StoredOrigin, dtype: str | torch.dtype) -> None:
        self._origin, source, hub = origin, origin.base.source, {"revision": origin.base.revision}
        trust = {"trust_remote_code": origin.trust_remote_code}
        config, _ = read_config(source, hub, dict(trust))
        self._stored = folder.quantization_config(source, config.to_dict(), **hub)
        if self._stored and (
            has_fp4(self._stored) or self._stored.get("quant_method") not in READERS
        ):
            raise self._quantized_already()
        if dtype == "auto":
            dtype = config.dtype or self._stored_dtype()
        if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
            raise ValueError(f"unknown dtype {name!r}: choose one of auto, {', '.join(_DTYPES)}")
        self.dtype = _DTYPES[name]
        self._readers: dict[str, TensorReader] = {}
        if origin.adapter:  # it may change the vocabulary or the head
            config = self._hold_whole("merges an adapter")
        for each in (config, config.get_text_config(decoder=True)):
            vars(each).pop("quantization_config", None)
        build = private.constructor(model_class(config), trust)
        with torch.device("cpu"), init_empty_weights(include_buffers=False):
            self.skeleton: Any = build(config, dtype=self.dtype).eval()
        self._shapes = {key: each.shape for key, each in self.skeleton.state_dict().items()}
        self.unused: list[str] = []

    def _quantized_already(self) -> ValueError:
        base, adapter = self._origin.base, self._origin.adapter
        source = reported_source(base.source, base.revision)
        advice = f", {source}" if source else ""
        if adapter and adapter != base:
            advice += f", with {adapter.name} as the adapter (--adapter)"
        return ValueError(
            f"{base.name} is quantized already: start from its dense original{advice}"
        )

    @functools.cached_property
    def files(self) -> list[Path]:
        """The safetensors files, if any. A hub model's are downloaded."""
        if single := self._origin.base.find(folder.WEIGHTS):
            return [single]
        index = self._origin.base.find(folder.INDEX)
        names = folder.shard_names(index) if index else []
        found = {name: self._origin.base.find(name) for name in names}
        if lost := [name for name, path in found.items() if path is None]:
            raise FileNotFoundError(f"{index} names {lost[0]}, which is not there")
        return [path for path in found.values() if path]

    def _stored_dtype(self) -> str:
        headers = TensorStore(self.files).headers.values()
        matrices = (each.dtype for each in headers if len(each.shape) > 1)
        first = next((each for each in matrices if each in FLOATS), "")
        return _STORED_DTYPES.get(first, "float32")

    def open(self) -> None:
        """Finds every tensor, and refuses files that do not fit the model."""
        needs_transformers = not self._origin.adapter and self._find_readers()
        for target, origin in list(self.skeleton.all_tied_weights_keys.items()):
            self._follow_tie(target, origin)
        missing = sorted(self._shapes.keys() - self._readers.keys())
        if missing and not needs_transformers:
            raise ValueError(f"the checkpoint lacks {missing[0]}")
        if missing:
            self._hold_whole("cannot stream this checkpoint")

    def _hold_whole(self, reason: str) -> Any:
        """Reads from the loaded model from now on, and gives its config."""
        warnings.warn(f"fp4kit {reason}, so it holds the whole model in host memory", stacklevel=1)
        model = self._origin.load_whole(self.dtype)
        state = model.state_dict()
        self._readers = {key: functools.partial(_copy, each) for key, each in state.items()}
        return model.config

    def _find_readers(self) -> bool:
        """Whether there may be more tensors, which only transformers' loader can make."""
        self._store = MappedStore(self.files)
        model, headers = self.skeleton, self._store.headers
        names = private.KeyNames.of_family(model)
        checkpoint = Checkpoint(self._stored, headers)
        taken = self._find_fp8(checkpoint)
        for name, source in find_sources(model, checkpoint, names).items():
            taken |= self._find_parts(name, source)
        is_incomplete, prefix = not self.files, f"{model.base_model_prefix}."
        for stored in headers.keys() - taken:
            renamed, is_converted = names.rename(stored)
            options = (renamed, renamed.removeprefix(prefix), prefix + renamed)
            key = next((each for each in options if each in self._shapes), None)
            is_incomplete |= is_converted
            if key and not is_converted:
                if (found := headers[stored].shape) != self._shapes[key]:
                    wanted = list(self._shapes[key])
                    raise ValueError(
                        f"{stored} has shape {list(found)}, but the model needs {wanted}"
                    )
                self._readers[key] = functools.partial(self._read_stored, stored)
            elif not is_converted and not re.search(_COMPUTED, renamed):
                if not private.is_ignorable(model, renamed):
                    raise ValueError(
                        f"the model has no place for the checkpoint's {stored}. If that is "
                        "harmless, load the model with transformers and save it again."
                    )
                self.unused.append(stored)
        return is_incomplete

    def _find_parts(self, name: str, source: Source) -> set[str]:
        """Of parameters that are made of several stored layers. Gives the keys of those."""
        module, taken = self.skeleton.get_submodule(name), set[str]()
        is_experts = dense_experts.is_dense_experts(module)
        for leaf, layers in source.parameters.items():
            if len(layers) > 1 or (is_experts and len(layers[0].shape) == 2):
                check_source(module, source)
                taken |= {layer.keys["weight"] for layer in layers}
                read = self._read_experts if is_experts else self._read_rows
                self._readers[f"{name}.{leaf}"] = functools.partial(read, module, leaf, layers)
        return taken

    def _find_fp8(self, checkpoint: Checkpoint) -> set[str]:
        """The keys of the scales, which the model has no place for."""
        layers = [layer for layer in checkpoint.layers if layer.scheme.kind != "dense"]
        is_more_than_fp8 = any(
            each.scheme.is_fp4 or "pre_quant_scale" in each.keys for each in layers
        )
        if is_more_than_fp8 or checkpoint.dialect.transforms:
            raise self._quantized_already()
        self._fp8 = {layer.keys["weight"]: layer for layer in layers}
        self.unused += checkpoint.attention_scales
        roles = (item for layer in layers for item in layer.keys.items())
        scales = {key for role, key in roles if role not in ("weight", "bias")}
        return scales.union(checkpoint.attention_scales)

    def _follow_tie(self, target: str, origin: str) -> None:
        """Either name finds the tensor. Like transformers, it unties two that differ."""
        readers = [self._readers[key] for key in (target, origin) if key in self._readers]
        if len(readers) == 2 and not torch.equal(*(read(torch.device("cpu")) for read in readers)):
            untie(self.skeleton, target)
        elif readers:
            self._readers[target] = self._readers[origin] = readers[0]

    def _read_stored(self, key: str, device: torch.device) -> Tensor:
        if layer := self._fp8.get(key):
            return layer.read_dense(self._store, device)
        return _copy(self._store.read(key), device)

    def _read_rows(
        self, module: nn.Module, leaf: str, layers: list[StoredLayer], device: torch.device
    ) -> Tensor:
        return torch.cat([layer.read_dense(self._store, device) for layer in layers])

    def _read_experts(
        self, module: nn.Module, leaf: str, layers: list[StoredLayer], device: torch.device
    ) -> Tensor:
        ways = len(parts_of(leaf))
        fused = torch.empty(getattr(module, leaf).shape, dtype=self.dtype, device=device)
        for index, expert in enumerate(fused):
            parts = layers[index * ways : (index + 1) * ways]
            rows = torch.stack([part.read_dense(self._store, device) for part in parts], 1)
            expert.copy_(dense_experts.to_their_order(module, leaf, rows.flatten(0, 1)))
        return fused

    def read(self, key: str, device: torch.device) -> Tensor:
        return self._readers[key](device)

    def dtype_of(self, key: str) -> torch.dtype:
        """The one that transformers would load it in."""
        return private.planned_dtype(self.skeleton, key, self.dtype)

    def original(self) -> Original:
        settings = FP4Config(None, stored=self._stored)  # for a draft head in FP8
        with private.overriding(self.skeleton.config, quantization_config=settings):
            return Original.read(self.skeleton, self.files)

    def fingerprint(self) -> object:
        """It changes when the weights do."""
        paths = [*self.files] or sorted(Path(self._origin.base.source).glob("*.bin"))
        if adapter := self._origin.adapter:
            paths += filter(None, map(adapter.find, _ADAPTER_FILES))
        return [(path.name, _fingerprint(path)) for path in paths]


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, copy=True)


def _fingerprint(path: Path) -> object:
    """A config may be a stand-in's, which is new in every run."""
    if path.suffix == ".json":
        return folder.read_json(path)
    return path.stat().st_size, path.stat().st_mtime_ns
