import contextlib
import functools
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer

from ..formats.w4a8 import FEWEST_FP8_TOKENS
from ..kernels.dispatch import FP8_PRODUCTS
from ..offline.data import first_windows, open_data
from ..offline.data.manual import MANUAL, open_manual
from ..offline.report import reported_source
from ..plugin import load, load_tokenizer
from ..plugin.hub.adapter import attach_adapter
from ..plugin.layers.hooks import has_adapter
from ..plugin.patch.selection import Formats
from . import data_options, options
from .environment import summarize
from .scoring import evaluate


def eval_command(
    model: options.Model,
    text: Annotated[
        str | None,
        typer.Option(help=f"What to score: {data_options.KINDS}. By default Python's manual."),
    ] = None,
    format: options.Format = None,
    activations: Annotated[
        str | None, typer.Option(help="Round the activations too: fp4 (W4A4) or fp8 (W4A8).")
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(help="Measure KL from this model. With --format, MODEL itself by default."),
    ] = None,
    windows: Annotated[int, typer.Option(min=1)] = 16,
    window_length: Annotated[int, typer.Option(min=2, help="In tokens.")] = 512,
    dtype: options.Dtype = "auto",
    device: options.Device = None,
    as_json: options.Json = False,
    fp4_head: options.Fp4Head = False,
    column: data_options.Column = None,
    split: data_options.Split = None,
    subset: data_options.Subset = None,
    adapter: options.Adapter = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Measure perplexity, and KL divergence from the unquantized model."""
    read = functools.partial(
        load, dtype=dtype, device_map=device, trust_remote_code=trust_remote_code
    )

    def read_model(formats: Formats | None = None, activations: str | None = None) -> Any:
        loaded = read(model, formats, activations=activations, revision=revision)
        return attach_adapter(loaded, adapter, revision) if adapter else loaded

    with _errors_as_json() if as_json else contextlib.nullcontext():
        formats = options.formats(format, fp4_head)
        if text is None and (column or split or subset):
            raise ValueError("--column, --split and --subset pick a part of --text: give that too")
        if activations == "fp8" and window_length < FEWEST_FP8_TOKENS:
            raise ValueError(f"--activations fp8 rounds windows from {FEWEST_FP8_TOKENS} tokens on")
        data = open_manual() if text is None else open_data(text, "text", column, split, subset)
        tokenizer = functools.partial(load_tokenizer, model, revision, trust_remote_code, adapter)
        ids = first_windows(data, tokenizer, windows, window_length)
        loaded = read_model(formats, activations)
        typer.echo(summarize(loaded), err=True)
        dense = read(reference) if reference else None
        settings = getattr(loaded.config, "quantization_config", None)  # none if all is dense
        if format and not reference and not (settings and settings.stored):
            dense = read_model()
        with _expecting_fp8() if activations == "fp8" else contextlib.nullcontext():
            scores = evaluate(loaded, ids, dense)
    if as_json:
        typer.echo(json.dumps(asdict(scores), allow_nan=False))
        return
    of_what = f" of {MANUAL}" if text is None else ""
    typer.echo(f"Perplexity: {scores.perplexity:.2f} over {scores.tokens} tokens{of_what}")
    if scores.kl is not None:
        typer.echo(f"Reference perplexity: {scores.reference_perplexity:.2f}")
        typer.echo(f"KL from the reference: {scores.kl:.4f} nats a token")
    elif settings and not has_adapter(loaded):  # the KL would be mostly the adapter's
        source = reported_source(loaded.name_or_path) or "ORIGINAL"
        typer.echo(f"For the KL from the unquantized model, add --reference {source}", err=True)


@contextlib.contextmanager
def _expecting_fp8() -> Iterator[None]:
    """A GPU rounds only the products that gain by it, which may be none."""
    FP8_PRODUCTS.clear()
    yield
    if not FP8_PRODUCTS[True]:
        raise ValueError(
            "--activations fp8 rounded nothing here, so the scores would be those without it. Try "
            "a longer --window-length, or --device cpu, which rounds in every layer that can."
        )
    typer.echo(f"W4A8 rounded {FP8_PRODUCTS[True]} of {FP8_PRODUCTS.total()} products", err=True)


@contextlib.contextmanager
def _errors_as_json() -> Iterator[None]:
    """A program that reads the output gets one JSON object, whatever happens."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a model's own code may print
            yield
    except Exception as error:
        typer.echo(json.dumps({"error": str(error)}))
        raise
