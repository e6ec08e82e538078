from typing import Annotated

import typer

from ..plugin import load_tokenizer
from . import options
from .environment import summarize


def generate_command(
    model: options.Model,
    prompt: str,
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
    """Stream a model's answer to a prompt."""
    from .answer import load_for_decoding, stream_answer

    formats = options.formats(format, fp4_head)
    tokenizer = load_tokenizer(model, revision, trust_remote_code, adapter)
    loaded = load_for_decoding(
        model, formats, dtype, device, revision, trust_remote_code, adapter, speculate
    )
    typer.echo(summarize(loaded), err=True)
    timing = stream_answer(loaded, tokenizer, prompt, max_new_tokens, temperature)
    rate = f", then {timing.tokens_per_second:.1f} tokens/s" if timing.tokens_per_second else ""
    typer.echo(
        f"{timing.tokens} tokens: the first in {timing.first_token_seconds:.2f} s{rate}", err=True
    )
