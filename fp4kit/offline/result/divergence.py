"""The result's KL from its source, on text that calibration did not see.

Both models run with one decoder layer on the device at a time.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..data import spread_windows
from ..data.held_out import HELD_OUT_LENGTH
from ..data.limits import check_windows, longest_window
from ..data.manual import MANUAL, open_manual
from ..data.windows import evenly
from ..scoring import Tally, predicts_text
from ..source import DenseModel
from ..stream import find_decoder_layers
from .solved import Solved

CPU_TOKENS, GPU_TOKENS = 1024, 4096
Packed = dict[str, Any]


def measure_kl(
    solved: Solved, spare: Tensor | None, tokenizer: Any, device: torch.device, progress: bool
) -> tuple[float | None, str]:
    """The KL in nats a token, and what it was measured on, or else why it was not.

    Args:
        spare: windows of the calibration data that were left over.
        tokenizer: for when there are none. It may be None.
    """
    model, tokens = solved.dense.skeleton, CPU_TOKENS if device.type == "cpu" else GPU_TOKENS
    has_spare = spare is not None and spare[:, 1:].numel() > 0
    if not predicts_text(model):
        return None, "the model does not predict the next token of a text"
    if not has_spare and tokenizer is None:
        return None, "there is no tokenizer, and no calibration data to spare"
    try:
        if spare is not None and has_spare:
            windows = evenly(spare, max(1, tokens // spare.shape[1]))
            text = "the calibration data that were held out"
        else:
            windows, text = _manual_windows(model, tokenizer, tokens), MANUAL
        check_windows(windows, model)
        kl = _kl(solved, windows.to(device), progress)
    except Exception as error:  # whatever a model's forward raises, the result must not be lost
        warnings.warn(f"fp4kit could not measure the KL: {error}", stacklevel=1)
        return None, f"scoring failed with {type(error).__name__}"
    return kl, f"{windows[:, 1:].numel()} tokens of {text}"


def _manual_windows(model: Any, tokenizer: Any, tokens: int) -> Tensor:
    length = min(HELD_OUT_LENGTH, tokens, longest_window(model) or tokens)
    size = (tokens // length, length)
    return spread_windows(open_manual(), lambda: tokenizer, *size, size)[0]


def _kl(solved: Solved, windows: Tensor, progress: bool) -> float:
    dense, device = solved.dense, windows.device
    layers = find_decoder_layers(dense.skeleton)
    depth = len(dense.skeleton.get_submodule(layers))

    def packed(name: str) -> Packed:
        """In a decoder layer, or for "" in all the rest."""
        parts = [name] if name else [p for p in solved.parts if not p.startswith(f"{layers}.")]
        return {key: each for part in parts for key, each in solved.packed(part, device).items()}

    with tqdm(desc="Scoring", total=2 * depth, unit="layer", disable=not progress) as bar:
        theirs = _logits(dense.unrotated(), lambda _: {}, layers, windows, bar)
        ours = _logits(dense, packed, layers, windows, bar)
    tally = Tally("the result", "the source")
    for each in zip(windows, ours, theirs, strict=True):
        tally.add(*each)
    return max(0.0, tally.scores().kl or 0.0)  # rounding can take a tiny one below zero


def _logits(
    dense: DenseModel, packed: Callable[[str], Packed], layers: str, windows: Tensor, bar: Any
) -> Tensor:
    def build(name: str, *without: str) -> nn.Module:
        modules = packed(name)
        module = dense.module(name, windows.device, (*without, *modules))
        for key, each in modules.items():
            module.set_submodule(key.removeprefix(f"{name}."), each)
        # Most CPUs multiply 16-bit floats several times slower, and this would outlast the search.
        return module.float() if windows.device.type == "cpu" else module

    def run_layer(name: str, *arguments: Any, **options: Any) -> Any:
        bar.update()
        return build(name)(*arguments, **options)

    model = build("", layers)
    for index, layer in enumerate(model.get_submodule(layers).children()):
        layer.forward = functools.partial(run_layer, f"{layers}.{index}")
    return model(input_ids=windows, use_cache=False).logits
