"""`fp4kit serve --engine vllm`: this process becomes `vllm serve`, with the plugin on."""

import json
import os
import sys
import warnings
from importlib.metadata import entry_points, version
from importlib.util import find_spec

import torch

from ..checkpoints import folder
from ..checkpoints.reader import has_fp4
from ..offline.origin import Files, StoredOrigin, open_origin
from ..plugin.hub.adapter import Adapter
from ..plugin.vllm import SWITCH
from .model_cache import quantized
from .server.source import ModelSource

_PLUGIN = "fp4kit"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM makes room for

Flags = dict[str, object]  # True stands for a flag without a value, and None or False for no flag


def serve(
    source: ModelSource, name: str, host: str, port: int, api_key: str | None, passed_on: list[str]
) -> None:
    _check_install()
    hub = (source.revision, source.trust_remote_code)
    # A stand-in for files that are not plain UTF-8 must last as long as the server does.
    with open_origin(source.name, source.adapter, *hub) as origin:
        assert isinstance(origin, StoredOrigin)
        flags: Flags = {"host": host, "port": port, "served-model-name": name}
        flags |= {"dtype": source.dtype, "trust-remote-code": source.trust_remote_code}
        if source.formats:
            model = str(quantized(origin, source.formats, source.dtype))
            torch.cuda.empty_cache()
        else:
            model, flags["revision"] = origin.base.source, origin.base.revision
            _warn_if_dense(origin.base)
            flags |= _lora_flags(origin, name)
        # With "=", a value that starts with a dash stays a value.
        words = [f"--{k}" if v is True else f"--{k}={v}" for k, v in flags.items() if v]
        # -P keeps the working directory's modules from shadowing vLLM's.
        command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", model]
        os.execve(sys.executable, [*command, *words, *passed_on], _environment(api_key))


def _check_install() -> None:
    if not find_spec("vllm"):
        raise ValueError(
            "--engine vllm needs vLLM, which is fp4kit's `vllm` extra: "
            'run pip install ".[vllm]" in a clone of fp4kit'
        )
    if not entry_points(group="vllm.general_plugins", name=_PLUGIN):
        raise ValueError("vLLM finds the plugin only if fp4kit is installed: pip install .")
    has_device = torch.accelerator.is_available() or "VLLM_TARGET_DEVICE" in os.environ
    # Its builds for other devices than NVIDIA's have those in their version, as in "+cpu".
    if not has_device and version("vllm").partition("+")[2][:2] in ("", "cu"):
        raise ValueError("this vLLM needs a GPU, and there is none: leave out --engine vllm")


def _warn_if_dense(base: Files) -> None:
    hub = {"revision": base.revision}
    config = folder.read_json(folder.find_config(base.source, **hub))
    if not has_fp4(folder.quantization_config(base.source, config, **hub) or {}):
        warnings.warn(
            f"{base.name} has no FP4 layers, so vLLM runs it without fp4kit: pass --format",
            stacklevel=1,
        )


def _lora_flags(origin: StoredOrigin, name: str) -> Flags:
    """The adapter answers to the model's name, and the model alone to another."""
    if not (files := origin.adapter):
        return {}
    adapter = Adapter.read(files.source, {"revision": files.revision})
    adapter.check_basis(origin.base.name, origin.base.revision)
    if adapter.kind != "LORA":
        raise ValueError(
            f"{files.name} holds a {adapter.kind} adapter, and vLLM runs only LoRA: "
            "serve the dense model with --format, which merges it"
        )
    rank = max(
        [adapter.settings.get("r") or 0, *(adapter.settings.get("rank_pattern") or {}).values()]
    )
    warnings.warn(
        f"ask for the model {name!r}: vLLM lists '{name}-base' first, which lacks the adapter",
        stacklevel=1,
    )
    has_tokenizer = origin.tokenizer == files
    return {
        "served-model-name": f"{name}-base",
        "enable-lora": True,
        "lora-modules": json.dumps({"name": name, "path": str(adapter.path.parent)}),
        "max-lora-rank": next((size for size in _LORA_RANKS if size >= rank), rank),
        "tokenizer": has_tokenizer and files.source,
        "tokenizer-revision": has_tokenizer and (files.revision or "main"),
    }


def _environment(api_key: str | None) -> dict[str, str]:
    environment = {"VLLM_NO_USAGE_STATS": "1", **os.environ, SWITCH: "1"}
    if "VLLM_PLUGINS" in environment:  # vLLM then loads only those
        environment["VLLM_PLUGINS"] += f",{_PLUGIN}"
    if api_key:  # not as a flag, which the process list would show
        environment["VLLM_API_KEY"] = api_key
    return environment
