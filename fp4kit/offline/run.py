"""The offline quantizer's entry point."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..kernels.devices import usable_device
from ..plugin.patch.selection import Formats, Selection, Skip
from .data import DataSource, open_data
from .recipe import Recipe
from .report import QuantizationReport


def quantize_model(
    model: str | PathLike[str] | nn.Module,
    out: str | PathLike[str] | None = None,
    format: Formats = "nvfp4",
    calibration: DataSource | None = None,
    *,
    self_calibrate: bool = False,
    effort: str = "normal",
    column: str | None = None,
    split: str | None = None,
    subset: str | None = None,
    adapter: str | PathLike[str] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    tokenizer: Any = None,
    rotate: str | None = "none",
    activations: str | None = None,
    fit_transform: bool = True,
    skip: Skip = None,
    windows: int | None = None,
    window_length: int | None = None,
    seed: int = 0,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device | None = None,
    measure_kl: bool = True,
    overwrite: bool = False,
    progress: bool = True,
) -> QuantizationReport:
    """Turn a dense checkpoint into an FP4 one, a layer at a time. A run that was killed resumes.

    Args:
        model: a folder, or a name on the hub. An adapter's is merged into its base model. Or a
            loaded model, which is changed in place once all its layers are solved.
        out: the folder to write. It appears only when it is whole. A loaded model needs none.
        format: this and `skip` are as for `patch_model`.
        calibration: a file, a folder or a hub data set; or strings, records or token ids in a
            list, a tensor, a `Dataset`, a `DataLoader` or an iterator; or a tokenizer's output.
            With it or `self_calibrate` GPTQ runs, and otherwise the scale search alone.
        self_calibrate: whether to calibrate on text that the model writes, beside any other.
        effort: "high" takes longer for less error. The checkpoint is of the same kind.
        column: the one to read, where the records are of no layout that fp4kit knows.
        split, subset: of a hub data set or a folder. The split is by default "train".
        adapter: a peft adapter to merge into `model` first, whatever base it names.
        revision, trust_remote_code: of `model`, as for `from_pretrained`.
        tokenizer: a loaded model's. By default the one in the folder or repository it came from.
        rotate: "fused" rotates the residual stream and the value heads inside the weights.
            "block" rotates each block of every layer's input at run time.
        activations: "fp4" calibrates for W4A4.
        fit_transform: whether W4A4 gets a transform for each block, which only fp4kit can load.
        windows, window_length: how much calibration data to use, and how much to draw. By default
            up to 128 windows of 2048 tokens on a GPU, and up to 32 of 512 on a CPU. Rows of token
            ids that have one length are by default the windows.
        seed: of the rotations and the samples.
        dtype: of the calibration, and of what stays dense.
        device: by default the GPU, if there is one.
        measure_kl: whether to score the result against its source, for the report.
        overwrite: whether to replace a model that is in `out` already.
    """
    # transformers is slow to import, so not at the top.
    from .origin import open_origin
    from .quantization import Quantization
    from .workspace import check_destination

    if out is None and isinstance(model, str | PathLike):
        raise TypeError(
            "quantize_model needs `out`, the folder to write, unless given a loaded model"
        )
    is_calibrated = calibration is not None or bool(self_calibrate)
    if not is_calibrated and (windows, window_length) != (None, None):
        raise ValueError("windows and window_length need calibration data, or self_calibrate")
    if calibration is None and (column or split or subset):
        raise ValueError("column, split and subset need calibration data")
    is_fitted = bool(activations and fit_transform)
    recipe = Recipe(
        is_calibrated, rotate or "none", activations, is_fitted, seed, bool(self_calibrate), effort
    )
    selection = Selection(format, skip)
    destination = None if out is None else Path(out).expanduser().resolve()
    if device == "auto":  # one layer at a time needs one device
        device = None
    home = getattr(model, "device", None)
    if device is None and home and home.type not in ("cpu", "meta"):
        device = home
    place = usable_device(device)
    with (
        open_origin(model, adapter, revision, trust_remote_code, tokenizer) as origin,
        torch.no_grad(),
        torch.autocast(place.type, enabled=False),
    ):
        if destination:
            check_destination(destination, origin.folders, overwrite)
        data = None
        if calibration is not None:
            data = open_data(calibration, "calibration", column, split, subset)
        quantization = Quantization(origin, recipe, selection, dtype, place)
        if is_calibrated:
            quantization.choose_windows(data, windows, window_length)
        recipe.give_warnings(quantization.gains_from_own_text)
        return quantization.run(destination, overwrite, progress, measure_kl)
