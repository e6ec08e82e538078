"""Arguments that several commands share."""

from typing import Annotated

import typer

from ..kernels.devices import usable_device


def _device(name: str | None) -> str:
    if name == "auto":  # a device map over all GPUs
        return name
    try:
        device = usable_device(name)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise typer.BadParameter(f"cannot use {name!r}: {error}") from None
    return name or device.type


def formats(format: str | None, fp4_head: bool) -> str | dict[str, str] | None:
    if not fp4_head:
        return format
    if not format:
        raise typer.BadParameter("--fp4-head needs --format")
    return {"*": format, "lm_head": format}


Model = Annotated[
    str, typer.Argument(help="A model or an adapter: a folder, or a name on the Hugging Face hub.")
]
Format = Annotated[
    str | None, typer.Option(help="Quantize a dense model: nvfp4, mxfp4, fp8 or mxfp8.")
]
Fp4Head = Annotated[
    bool, typer.Option("--fp4-head", help="Quantize lm_head too: faster, and less accurate.")
]
Dtype = Annotated[str, typer.Option(help="Of the activations: auto, bfloat16, float16 or float32.")]
Device = Annotated[
    str | None,
    typer.Option(
        callback=_device, help="By default the GPU, if any. auto: all GPUs, but one to quantize."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub model.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that the model comes with.")
]
Adapter = Annotated[
    str | None, typer.Option(help="A peft adapter to put on MODEL: a folder, or a name on the hub.")
]
Speculate = Annotated[
    bool, typer.Option(help="On a GPU, check drafts from the text so far: the same text, sooner.")
]
