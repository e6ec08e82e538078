import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from ..plugin import load_tokenizer
from . import options
from .environment import summarize


def generate_command(
    model: options.Model,
    prompt: Annotated[
        str | None, typer.Argument(help="Leave it out to chat: each line that you type is a turn.")
    ] = None,
    format: options.Format = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    dtype: options.Dtype = "auto",
    device: options.Device = None,
    fp4_head: options.Fp4Head = False,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    adapter: options.Adapter = None,
    speculate: options.Speculate = True,
) -> None:
    """Stream a model's answer to a prompt, or chat with it."""
    from .answer import Message, load_for_decoding, stream_answer

    formats = options.formats(format, fp4_head)
    tokenizer = load_tokenizer(model, revision, trust_remote_code, adapter)
    if prompt is None and not tokenizer.chat_template:
        raise ValueError(f"{model} has no chat template, so it cannot chat: give it a PROMPT")
    loaded = load_for_decoding(
        model, formats, dtype, device, revision, trust_remote_code, adapter, speculate
    )
    typer.echo(summarize(loaded), err=True)
    history: list[Message] = []
    for turn in _typed_turns() if prompt is None else [prompt]:
        answer = stream_answer(loaded, tokenizer, turn, max_new_tokens, temperature, history)
        history += [
            {"role": "user", "content": turn},
            {"role": "assistant", "content": answer.text},
        ]
        rate = f", then {answer.tokens_per_second:.1f} tokens/s" if answer.tokens_per_second else ""
        first = f"the first in {answer.first_token_seconds:.2f} s"
        typer.echo(f"{answer.tokens} tokens: {first}{rate}", err=True)


def _typed_turns() -> Iterator[str]:
    """The lines of standard input that are not blank."""
    marker = "> " if sys.stdin.isatty() else ""
    if marker:
        typer.echo("Type a message and press Enter. Ctrl-D ends the chat.", err=True)
    while True:
        typer.echo(marker, nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        if turn := line.strip():
            yield turn
