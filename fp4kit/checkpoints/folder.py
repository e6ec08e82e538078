"""A checkpoint's files, in a folder or on the hub."""

import contextlib
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from . import deepseek, foreign, modelopt
from .replacing import DRAFT_PREFIX, finish_saves_in
from .schema import ModelConfig
from .scheme import CONFIG as CONFIG
from .scheme import SIDE_FILE, Json
from .stand_in import as_plain_utf8 as as_plain_utf8
from .store import Header, headers_of
from .text import read_json as read_json

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, GENERATION = "adapter_config.json", "generation_config.json"
REPORT = "quantization_report.json"
# In the order in which transformers looks for them.
_WEIGHT_FILES = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_NO_DOWNLOAD = {"local_files_only": True, "force_download": False}


def label(source: object, revision: str | None) -> str:
    return f"{source}@{revision}" if revision else str(source)


def find_file(source: str | Path, name: str, **hub: Any) -> Path | None:
    """A file of a folder, or of a hub repository, which it downloads."""
    from transformers.utils.hub import cached_file

    source = os.path.expanduser(source)
    if Path(source).is_file() and source.lower().endswith(".gguf"):
        raise NotADirectoryError(foreign.refusal(source, "the GGUF"))
    if Path(source).is_file():
        raise NotADirectoryError(f"{source} is a file: name the folder that holds the checkpoint")
    if not os.path.isdir(source) and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise FileNotFoundError(f"{source} is neither a folder nor a name on the hub")
    finish_saves_in(Path(source, hub.get("subfolder") or ""))
    found = cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)
    return Path(found) if found else None


def find_config(source: str | Path, **hub: Any) -> Path:
    if path := find_file(source, CONFIG, **hub):
        return path
    folder = Path(source).expanduser()
    _refuse_gguf(source, **hub)
    if not folder.is_dir():
        raise FileNotFoundError(f"{source} is no folder, and has no {CONFIG} on the hub or cached")
    cause = ": a save to it did not finish" * any(folder.glob(f"{DRAFT_PREFIX}*"))
    raise FileNotFoundError(f"{source} has no {CONFIG}{cause}")


def _refuse_gguf(source: str | Path, subfolder: str | None = None, **_: Any) -> None:
    """For a source that lacks the usual files. A hub repository is judged by its name."""
    folder = Path(source, subfolder or "").expanduser()
    if folder.is_dir():
        if any(folder.glob("*.gguf")) or any(folder.glob("*/*.gguf")):
            raise FileNotFoundError(foreign.refusal(source, "the GGUF"))
    elif "gguf" in str(source).lower():
        cause = f"{source} has no {CONFIG} or no weights on the hub or cached. By its name, it"
        raise FileNotFoundError(foreign.refusal(cause, "the GGUF"))


def quantization_config(source: str | Path, config: Json, **hub: Any) -> Json | None:
    """What `config`, which is config.json's content, and ModelOpt's side file say together."""
    fields = ModelConfig.read(config, CONFIG)
    found = fields.quantization_config or fields.text_config.quantization_config
    foreign.check_config(source, config, found or {})
    method = (found or {}).get("quant_method", "modelopt")
    if method not in ("modelopt", "modelopt_fp4", "fp8"):
        return found
    side_file = find_file(source, SIDE_FILE, **hub)
    both = (found or {}) | modelopt.from_side_file(read_json(side_file)) if side_file else found
    if method != "fp8" or not both:
        return both
    has_fp4 = config.get("expert_dtype") == "fp4" or modelopt.has_fp4(both)
    return both | {"quant_method": deepseek.METHOD} if has_fp4 else found


def reported_recipe(source: str | Path, **hub: Any) -> Json:
    """How fp4kit quantized it. Empty for any other model, and where the report cannot be read."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if path := find_file(source, REPORT, **hub):
            return dict(read_json(path)["recipe"])
    return {}


def shard_names(index: Path) -> list[str]:
    """Refuses an index that points outside its folder."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        path = PureWindowsPath(name)  # knows both kinds of slash
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{index} points outside its folder, to {name}")
    return names


def check_index(source: str | Path, **hub: Any) -> None:
    """Refuses an index that transformers would fail on."""
    if (index := find_weights(source, **hub)) is None:
        _refuse_gguf(source, **hub)
    elif index.suffix == ".json":
        shard_names(index)
        if not isinstance(read_json(index).get("metadata"), dict):
            raise ValueError(f'{index} has no metadata: add "metadata": {{}} beside its weight_map')


def check_index_in(folder: str | Path) -> None:
    """For when all that is known is a name that may be a folder's."""
    if (index := Path(folder, INDEX)).is_file():
        shard_names(index)


def find_weights(source: str | Path, **hub: Any) -> Path | None:
    """The one file of weights, or the index of several."""
    return next(filter(None, (find_file(source, name, **hub) for name in _WEIGHT_FILES)), None)


def fetch_shards(source: str | Path, **hub: Any) -> None:
    """Downloads a hub model's, several at a time."""
    from transformers.utils.hub import cached_files

    index = None if os.path.isdir(source) else find_weights(source, **hub)
    if index and index.suffix == ".json":
        cached_files(source, shard_names(index), **hub)


def local_headers(source: str | Path, **hub: Any) -> dict[str, Header] | None:
    """None if the weights are not all on this machine."""
    if (first := find_weights(source, **hub | _NO_DOWNLOAD)) is None:
        return None
    if first.suffix != ".json":
        return headers_of([first])
    shards = [first.parent / name for name in shard_names(first)]
    lost = [shard.name for shard in shards if not shard.is_file()]
    if lost and Path(source).expanduser().is_dir():
        raise FileNotFoundError(f"{first} names {lost[0]}, which is not there")
    return None if lost else headers_of(shards)


def read_headers(source: str | Path, revision: str | None = None) -> dict[str, Header]:
    """Without reading or downloading any weights."""
    from huggingface_hub import get_safetensors_metadata
    from huggingface_hub.errors import NotASafetensorsRepoError, OfflineModeIsEnabled

    if (headers := local_headers(source, revision=revision)) is not None:
        return headers
    no_weights = FileNotFoundError(f"{source} has neither {WEIGHTS} nor {INDEX}")
    if Path(source).expanduser().is_dir():
        _refuse_gguf(source)
        raise no_weights
    if index := find_file(source, INDEX, revision=revision):
        shard_names(index)
    try:
        files = get_safetensors_metadata(str(source), revision=revision).files_metadata.values()
    except NotASafetensorsRepoError:
        _refuse_gguf(source)
        raise no_weights from None
    except OfflineModeIsEnabled:
        raise FileNotFoundError(
            f"the hub is offline, and the cache lacks {source}'s weights"
        ) from None
    tensors = (item for file in files for item in file.tensors.items())
    return {name: Header(info.dtype, tuple(info.shape)) for name, info in tensors}
