from pathlib import Path
from typing import Annotated

import typer

from ..offline import quantize_model
from ..offline.report import DENSE
from . import data_options, options


def quantize_command(
    model: options.Model,
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    format: Annotated[str, typer.Option(help="nvfp4, mxfp4, fp8 or mxfp8.")] = "nvfp4",
    layer_format: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=FORMAT",
            help=f"Another format for some layers, or {DENSE}. May be repeated: a layer's "
            "full name wins, then the first match, and --format is for the rest.",
        ),
    ] = None,
    calibration: Annotated[
        str | None, typer.Option(help=f"Turns GPTQ on: {data_options.KINDS}.")
    ] = None,
    self_calibrate: Annotated[
        bool,
        typer.Option("--self-calibrate", help="Turns GPTQ on, with text that the model writes."),
    ] = False,
    effort: Annotated[
        str, typer.Option(help="normal, or high: slower, and more accurate. Needs calibration.")
    ] = "normal",
    rotate: Annotated[
        str, typer.Option(help="none, fused (inside the weights) or block (at run time).")
    ] = "none",
    activations: Annotated[str | None, typer.Option(help="fp4: calibrate for W4A4.")] = None,
    fit_transform: Annotated[
        bool, typer.Option(help="Give W4A4 a transform for each block. Only fp4kit loads that.")
    ] = True,
    skip: Annotated[
        list[str] | None, typer.Option(help="A name or pattern to leave dense. May be repeated.")
    ] = None,
    windows: Annotated[
        int | None, typer.Option(min=1, help="By default up to 128 on a GPU, and 32 on a CPU.")
    ] = None,
    window_length: Annotated[
        int | None, typer.Option(min=1, help="By default 2048 tokens on a GPU, and 512 on a CPU.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the rotations and the samples.")] = 0,
    dtype: options.Dtype = "auto",
    device: options.Device = None,
    measure_kl: Annotated[
        bool, typer.Option(help="Score the result against its source, for the report.")
    ] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model in OUT.")] = False,
    column: data_options.Column = None,
    split: data_options.Split = None,
    subset: data_options.Subset = None,
    adapter: options.Adapter = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Turn a dense model into an FP4 checkpoint. Run it again to resume."""
    report = quantize_model(
        model,
        out,
        _formats(layer_format, format) if layer_format else format,
        calibration,
        self_calibrate=self_calibrate,
        effort=effort,
        column=column,
        split=split,
        subset=subset,
        adapter=adapter,
        revision=revision,
        trust_remote_code=trust_remote_code,
        rotate=rotate,
        activations=activations,
        fit_transform=fit_transform,
        skip=skip or None,
        windows=windows,
        window_length=window_length,
        seed=seed,
        dtype=dtype,
        device=device,
        measure_kl=measure_kl,
        overwrite=overwrite,
    )
    typer.echo(f"{report}\nSaved to {out}")


def _formats(rules: list[str], usual: str) -> dict[str, str | None]:
    formats: dict[str, str | None] = {}
    for rule in (*rules, f"*={usual}"):
        pattern, _, format = map(str.strip, rule.rpartition("="))  # a regex may hold one too
        if not (pattern and format):
            raise typer.BadParameter(
                f"{rule!r} is not PATTERN=FORMAT, such as down_proj=fp8",
                param_hint="--layer-format",
            )
        formats.setdefault(pattern, None if format.lower() == DENSE else format)
    return formats
