import ipaddress
import warnings
from enum import StrEnum
from importlib.util import find_spec
from typing import Annotated

import typer

from . import options

# What the transformers engine alone can do.
_NOT_FOR_VLLM = ("device", "max_body_mib", "open_media", "speculate")


class EngineName(StrEnum):
    TRANSFORMERS = "transformers"
    VLLM = "vllm"


def serve_command(
    context: typer.Context,
    model: options.Model,
    engine: Annotated[
        EngineName, typer.Option(help="vllm batches many clients, and takes vLLM's own flags too.")
    ] = EngineName.TRANSFORMERS,
    format: options.Format = None,
    fp4_head: options.Fp4Head = False,
    host: Annotated[str, typer.Option(help="Beyond loopback, set --api-key too.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    dtype: options.Dtype = "auto",
    device: options.Device = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="FP4KIT_API_KEY", help="The key that clients must send.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model's name for clients. By default MODEL.")
    ] = None,
    max_body_mib: Annotated[int, typer.Option(min=1, help="A larger request is refused.")] = 4,
    open_media: Annotated[
        bool, typer.Option(help="Open the URLs and paths of images and audio that clients name.")
    ] = True,
    adapter: options.Adapter = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    speculate: options.Speculate = True,
) -> None:
    """Serve a model to OpenAI clients, through transformers' server or vLLM's."""
    _check_flags(context, engine)
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise ValueError("--api-key is empty, or starts or ends with white space")
    if api_key is None and not _is_loopback(host):
        warnings.warn(
            f"anyone who can reach this machine can use the server on {host!r}: set --api-key",
            stacklevel=1,
        )
    from .server.source import ModelSource

    formats = options.formats(format, fp4_head)
    source = ModelSource(
        model, formats, dtype, device, revision, trust_remote_code, adapter, speculate
    )
    if engine is EngineName.VLLM:
        from . import vllm_engine

        if api_key and not _is_loopback(host):
            warnings.warn(
                "vLLM's key leaves some routes open, /invocations among them: use a proxy",
                stacklevel=1,
            )
        return vllm_engine.serve(
            source, served_model_name or model, host, port, api_key, context.args
        )
    if missing := [name for name in ("fastapi", "openai", "uvicorn") if not find_spec(name)]:
        raise ValueError(f"serving needs fp4kit's `serve` extra: pip install {' '.join(missing)}")
    from .server.hooks import serve

    if open_media and not _is_loopback(host) and hasattr(source.processor, "tokenizer"):
        warnings.warn(
            "clients can make the server open any URL, or any image or audio on this machine: "
            "pass --no-open-media",
            stacklevel=1,
        )
    serve(source, served_model_name, host, port, api_key, max_body_mib, open_media)


def _check_flags(context: typer.Context, engine: EngineName) -> None:
    """The parser lets unknown flags through for vLLM, and takes the first of them for MODEL."""
    model = context.params["model"]
    unknown = [model] if model.startswith("-") else context.args
    if engine is EngineName.TRANSFORMERS:
        if unknown:
            context.fail(f"No such option or argument: {unknown[0]}")
        return
    if model.startswith("-"):
        context.fail(f"Put MODEL before vLLM's own flags, such as {model}")
    for parameter in context.command.params:
        origin = context.get_parameter_source(parameter.name)
        if parameter.name in _NOT_FOR_VLLM and origin and origin.name == "COMMANDLINE":
            flag = (parameter.secondary_opts or parameter.opts)[0]
            context.fail(f"{flag} is not for --engine vllm")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
