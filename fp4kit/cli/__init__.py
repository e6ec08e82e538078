"""The fp4kit command."""

import os
import sys
import warnings
from typing import Annotated

import torch
import typer

from .._version import __version__
from .eval import eval_command
from .generate import generate_command
from .info import info_command
from .inspect import inspect_command
from .quantize import quantize_command
from .serve import serve_command

app = typer.Typer(
    help="Run Hugging Face models with FP4 weights.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("generate")(generate_command)
# Other flags are vLLM's, and the command itself refuses them for any other engine.
app.command("serve", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    serve_command
)
app.command("quantize")(quantize_command)
app.command("eval")(eval_command)
app.command("inspect")(inspect_command)
app.command("info")(info_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"fp4kit {__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="fp4kit")
    except (
        ValueError,
        FloatingPointError,
        OSError,
        NotImplementedError,
        torch.OutOfMemoryError,
    ) as error:
        if os.environ.get("FP4KIT_TRACEBACK"):
            raise
        sys.exit(" ".join(["error:", *map(str.strip, str(error).splitlines())]))
