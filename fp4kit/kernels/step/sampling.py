"""Picks each sequence's next token in one launch."""

import torch
from torch import Tensor

from ..cuda.arguments import pack
from ..cuda.compiler import Variant
from .launch import gpu_of, launch
from .ranking import CLASSES, rank_classes

MAX_VOCABULARY = 2**22


def sample(scores: Tensor, filters: Tensor | None, copy: Tensor | None = None) -> Tensor:
    """For each row of float32 scores: the best token, or with `filters` a draw.

    Those are top-k, top-p and min-p, in float32, and apply in that order. A draw uses torch's
    random numbers just as `torch.multinomial` would. A row with a NaN gives -1, and in a draw so
    does one with +inf, or with nothing but -inf. Given `copy`, in pinned memory, the tokens go
    there too, and the result has 0 for -1.
    """
    rows, vocabulary = scores.shape
    if vocabulary > MAX_VOCABULARY:
        raise ValueError(f"there may be at most {MAX_VOCABULARY:,} scores a row, not {vocabulary}")
    scores = scores if scores.stride(1) == 1 else scores.contiguous()
    noise = None if filters is None else scores.new_empty(rows, vocabulary).exponential_()
    tokens = scores.new_empty(rows, dtype=torch.long)
    sizes = {"stride": scores.stride(0), "vocabulary": vocabulary}
    tensors = {"scores": scores, "noise": noise, "filters": filters, "tokens": tokens, "copy": copy}
    classes = rank_classes(scores)
    argument = pack("sample", **tensors, classes=classes, **sizes)
    launch(sample_variant(gpu_of(scores).arch), scores, (rows, 1, 1), CLASSES, argument)
    return tokens


def sample_variant(arch: str) -> Variant:
    return Variant.of("sample", arch)
