"""A dense head's scores for the few tokens that rough scores put first."""

import torch
from torch import Tensor

from ..cuda.arguments import pack
from ..cuda.compiler import Variant
from ..cuda.kernel import ACTIVATIONS
from .launch import gpu_of, launch
from .projection import Part
from .ranking import CLASSES, rank_classes

SHORTLIST = 256
_THREADS = 128


def rescore(rough: Tensor, x: Tensor, head: Part) -> Tensor:
    """head(x) in float32 for at least the SHORTLIST best of `rough`, and -inf for the rest."""
    tokens, vocabulary = rough.shape
    scores = rough.new_empty(rough.shape, dtype=torch.float32)
    thresholds = rough.new_empty(tokens, dtype=torch.int32)
    tensors = {"rough": rough, "thresholds": thresholds, "x": x, "scores": scores}
    sizes = {"vocabulary": vocabulary, "octets": x.shape[1] // 8, "wanted": SHORTLIST}
    classes = rank_classes(rough)
    argument = pack(
        "rescore", **tensors, classes=classes, weight=head.data, bias=head.bias, **sizes
    )
    first, second = shortlist_variants(gpu_of(x).arch, x.dtype)
    launch(first, x, (tokens, 1, 1), CLASSES, argument)
    launch(second, x, (-(-vocabulary // _THREADS), tokens, 1), _THREADS, argument)
    return scores


def shortlist_variants(arch: str, dtype: torch.dtype) -> list[Variant]:
    macros = {"activation": ACTIVATIONS[dtype], "threads": _THREADS}
    return [Variant.of(name, arch, **macros) for name in ("find_threshold", "rescore")]
