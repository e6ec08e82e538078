import json
from collections import Counter
from dataclasses import asdict

import typer

from ..checkpoints.summary import summarize
from ..plugin.hub.adapter import find_adapter
from ..plugin.hub.config import check_config
from ..plugin.patch.report import group_names, readable_bytes
from . import options


def inspect_command(
    checkpoint: options.Model,
    as_json: options.Json = False,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Describe a checkpoint from its headers, without loading it."""
    hub = {"revision": revision}
    if adapter := find_adapter(checkpoint, **hub):
        checkpoint, hub = adapter.find_base(hub)
    summary = summarize(checkpoint, **hub)
    check_config(checkpoint, hub, trust_remote_code)
    adapted = adapter and f"{adapter.kind} on {checkpoint}"
    if as_json:
        typer.echo(json.dumps(asdict(summary) | {"adapter": adapted}))
        return
    counts = ", ".join(f"{n} {scheme}" for scheme, n in Counter(summary.layers.values()).items())
    in_fp4 = f"{summary.fp4_bits:.2f} in FP4 layers, " if summary.fp4_bits else ""
    lines = [
        f"Model: {summary.architecture}",
        *([f"Adapter: {adapted}"] if adapted else []),
        f"Format: {summary.format}",
        f"Producer: {summary.producer}",
        f"Layers: {counts}",
        *group_names(summary.layers),
        f"Transforms:{'' if summary.transforms else ' none'}",
        *(f"  {line}" for line in summary.transforms),
        f"Bits a weight: {in_fp4}{summary.overall_bits:.2f} overall",
        f"Size on disk: {readable_bytes(summary.file_bytes)}",
        f"Memory needed: {readable_bytes(summary.loaded_bytes)} for weights, in {summary.dtype}",
    ]
    typer.echo("\n".join(lines))
