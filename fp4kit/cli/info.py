from typing import Annotated

import torch
import typer

from .. import __version__
from . import environment
from .benchmark import table


def info_command(
    check: Annotated[
        bool,
        typer.Option("--check", help="Compare every kernel that runs here with the reference."),
    ] = False,
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="Time an FP4 layer beside a bf16 one.")
    ] = False,
) -> None:
    """Show the devices, the back end in use on each, and versions."""
    for name, fact in ({"fp4kit": __version__} | environment.describe()).items():
        typer.echo(f"{name:14}{fact}")
    faults = []
    for name, fault in environment.check() if check else ():
        typer.echo(f"{name:20}{f'WRONG: {fault}' if fault else 'matches the reference'}")
        faults.append(fault)
    if benchmark:
        typer.echo()
        for line in table(torch.device("cuda:0" if torch.cuda.is_available() else "cpu")):
            typer.echo(line)
    if any(faults):
        raise typer.Exit(1)
