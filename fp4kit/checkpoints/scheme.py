"""What a reader tells about a checkpoint: how each layer is stored, and under which names."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..formats import FORMATS

Json = dict[str, Any]
CONFIG = "config.json"
SIDE_FILE = "hf_quant_config.json"  # ModelOpt's
# An unknown key in a config group's "weights" makes transformers and vLLM refuse the checkpoint.
MARKER = "requires_fp4kit"
_PREFIXES = (
    ("language_model.model.", "model.language_model."),
    ("language_model.lm_head", "lm_head"),
    ("vision_tower.", "model.vision_tower."),
    ("multi_modal_projector.", "model.multi_modal_projector."),
    ("visual.", "model.visual."),
)


@dataclass(frozen=True)
class Scheme:
    kind: str  # "nvfp4", "mxfp4", "fp8", "int8", "dense" or "unsupported"
    fp4_activations: bool = False
    block: tuple[int, int] | None = None  # the size that one FP8 scale covers, if configured
    refusal: str = ""  # why it is unsupported. Raised only if the model uses such a layer
    fp8_activations: bool = False
    is_marked: bool = False

    @classmethod
    def refused(cls, error: ValueError) -> "Scheme":
        return cls("unsupported", refusal=str(error))

    @property
    def is_fp4(self) -> bool:
        return self.kind in FORMATS

    @property
    def is_fp8(self) -> bool:
        """With scales of any layout, which only the tensors tell."""
        return self.kind == "fp8"

    @property
    def has_global_scale(self) -> bool:
        return self.is_fp4 and FORMATS[self.kind].has_global_scale

    @property
    def is_row_major(self) -> bool:
        """Whether even a Conv1D's weight is [N, K]. Other writers leave its FP8 as it lay."""
        return self.is_fp4 or self.is_marked

    @property
    def rounds_activations(self) -> bool:
        """To its weights' own width."""
        return self.fp4_activations if self.is_fp4 else self.fp8_activations


@dataclass(frozen=True)
class StoredActivations:
    """A checkpoint rounds this module's activations to its weights' format."""

    global_scales: tuple[float, ...] = ()  # static multipliers: one for each weight in the module


@dataclass(frozen=True)
class Dialect:
    """One tool's way of writing a checkpoint."""

    name: str
    producer: str
    schemes_of: Callable[[str], list[Scheme]]  # all that the config gives a layer, the best first
    codes: str = "weight"
    scales: tuple[str, ...] = ("weight_scale",)  # a layer has one of these
    global_scale: str = "weight_scale_2"
    input_scale: str = "input_scale"
    scales_divide: bool = False
    transforms: Json | None = None


def spellings(name: str) -> list[str]:
    """A multimodal model's modules have one name in its files and another in transformers.

    Configs use either.
    """
    for stored, loaded in _PREFIXES:
        for old, new in ((stored, loaded), (loaded, stored)):
            if name.startswith(old):
                return [name, new + name.removeprefix(old)]
    return [name]


def check_any_supported(schemes: Iterable[Scheme | None]) -> None:
    """A config with no scheme that we read is refused before its weights are downloaded."""
    refusals = [scheme.refusal for scheme in schemes if scheme]
    if refusals and all(refusals):
        raise ValueError(refusals[0])


def unsupported(what: str, found: object) -> ValueError:
    return ValueError(f"fp4kit does not support this checkpoint's {what}: {found}")
