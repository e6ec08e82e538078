import typer

from .. import __version__
from ..plugin.environment import describe


def info_command() -> None:
    """Show the devices, the back end in use on each, and versions."""
    for name, fact in ({"fp4kit": __version__} | describe()).items():
        typer.echo(f"{name:14}{fact}")
