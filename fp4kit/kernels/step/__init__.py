"""The operators of a fused step, on NVIDIA GPUs.

They are made to be captured in a CUDA graph, in which each launch overlaps the one before. Their
caller vouches for the tensors: contiguous, aligned, on one GPU and of one 16-bit dtype.
"""

from .attention import (
    HEAD_SIZES,
    PAGE_TOKENS,
    SHORT_CACHE,
    Attention,
    Rope,
    Sequences,
    attend,
    attend_prompt,
)
from .experts import Sum, combine_experts, experts_down, experts_up, fits_unsorted
from .latent import Latent, attend_latent
from .launch import has_kernels
from .pool import Pool, attend_pooled, prepare_pooled, rotate_heads
from .projection import Lora, Part, add_projection, can_fuse, multiply, prepare, project
from .ranking import CLASSES
from .recurrent import Columns, MixerInputs, Recurrence, recur
from .residual import (
    PLAIN,
    WIDTH_MULTIPLE,
    Branch,
    Norm,
    Stream,
    add,
    folded,
    folds,
    normalize,
    normalized,
)
from .router import MOST_CHOSEN, Choice, Router, choose_experts, score_experts
from .sampling import MAX_VOCABULARY, sample
from .shortlist import SHORTLIST, rescore

__all__ = [
    "CLASSES",
    "HEAD_SIZES",
    "MAX_VOCABULARY",
    "MOST_CHOSEN",
    "PAGE_TOKENS",
    "PLAIN",
    "SHORTLIST",
    "SHORT_CACHE",
    "WIDTH_MULTIPLE",
    "Attention",
    "Branch",
    "Choice",
    "Columns",
    "Latent",
    "Lora",
    "MixerInputs",
    "Norm",
    "Part",
    "Pool",
    "Recurrence",
    "Rope",
    "Router",
    "Sequences",
    "Stream",
    "Sum",
    "add",
    "add_projection",
    "attend",
    "attend_latent",
    "attend_pooled",
    "attend_prompt",
    "can_fuse",
    "choose_experts",
    "combine_experts",
    "experts_down",
    "experts_up",
    "fits_unsorted",
    "folded",
    "folds",
    "has_kernels",
    "multiply",
    "normalize",
    "normalized",
    "prepare",
    "prepare_pooled",
    "project",
    "recur",
    "rescore",
    "rotate_heads",
    "sample",
    "score_experts",
]
