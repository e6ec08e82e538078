"""What the offline quantizer did, as it is printed and as it is saved beside the weights."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..checkpoints.folder import REPORT, reported_recipe
from ..plugin.patch.report import group_names

GPTQ, SEARCH = "gptq", "search"
DENSE = "dense"  # `--layer-format`'s word for no format
_WORST_SHOWN = 5


@dataclass(frozen=True)
class LayerError:
    name: str
    error: float  # relative: of the outputs over the calibration data for GPTQ, else of the weights
    method: str  # "gptq", "search", or "search: " and why it is not GPTQ


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """Print it for a summary."""

    recipe: dict[str, Any]
    layers: list[LayerError]  # worst first
    skipped: dict[str, str]  # a layer's name, and why it is dense
    notices: list[str]  # on what the checkpoint lacks, and which loaders misread it
    kl: float | None = None  # from the source, in nats a token
    kl_note: str = ""  # the text that it was measured on, or why it was not measured

    def __repr__(self) -> str:
        lines = [f"Quantized {len(self.layers)} matrices. The largest relative errors:"]
        worst = self.layers[:_WORST_SHOWN]
        lines += [f"  {each.name}: {each.error:.3f} ({each.method})" for each in worst]
        if others := [each for each in self.layers if each.method not in (GPTQ, SEARCH)]:
            lines.append(f"{len(others)} of them were not calibrated, such as")
            lines += [f"  {each.name} ({each.method})" for each in others[:_WORST_SHOWN]]
        if self.skipped:
            lines += ["Left dense:", *group_names(self.skipped)]
        if self.kl is not None:
            lines.append(f"KL from the source: {self.kl:.3g} nats a token, on {self.kl_note}.")
        elif self.kl_note:
            lines.append(f"The KL from the source was not measured: {self.kl_note}.")
        return "\n".join(lines)

    def save(self, folder: Path) -> None:
        (folder / REPORT).write_text(json.dumps(asdict(self), indent=2) + "\n", "utf-8")


def reported_source(checkpoint: str, revision: str | None = None) -> str | None:
    """The model that a checkpoint's report names as its source, for advice in a message.

    None if an adapter was merged into it, as that model alone is then not the source.
    """
    recipe = reported_recipe(checkpoint, revision=revision)
    name = recipe.get("model")
    found = isinstance(name, str) and re.fullmatch(r"(\w[\w./-]*)(@.*)?", name)
    return found[1] if found and "adapter" not in recipe else None
