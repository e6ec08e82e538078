"""The first pass over each row of scores, by many blocks. csrc/common/ranking.cuh explains it."""

import torch
from torch import Tensor

from ..cuda.arguments import pack
from ..cuda.compiler import Variant
from ..cuda.kernel import ACTIVATIONS
from .launch import gpu_of, launch, vector

CLASSES = 1024
_MOST_PARTS = 16  # kMostParts


def rank_classes(scores: Tensor) -> dict[str, object]:
    """The fields of a Classes, for the next launch."""
    (rows, vocabulary), gpu = scores.shape, gpu_of(scores)
    parts = max(1, min(2 * gpu.sms // rows, -(-vocabulary // (8 * CLASSES)), _MOST_PARTS))
    classes = {"best": scores.new_empty(rows, parts, CLASSES, dtype=torch.long), "parts": parts}
    sizes = {"stride": scores.stride(0), "vocabulary": vocabulary}
    argument = pack("rank_classes", scores=vector(scores), classes=classes, **sizes)
    launch(
        rank_classes_variant(gpu.arch, scores.dtype), scores, (parts, rows, 1), CLASSES, argument
    )
    return classes


def rank_classes_variant(arch: str, dtype: torch.dtype) -> Variant:
    return Variant.of("rank_classes", arch, activation=ACTIVATIONS.get(dtype, "Bfloat16"))
