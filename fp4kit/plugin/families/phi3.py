"""Phi-3 and Phi-4: Mistral with merged projections."""

from . import mistral
from .family import Family
from .reader import Ends, Reader
from .rope import has_moving_rope


def ends(read: Reader) -> Ends:
    """Past its original length a long rope changes, and the old keys are computed anew with it."""
    is_moving = has_moving_rope(read.decoder.rotary_emb)
    return Ends(restart=read.config.original_max_position_embeddings if is_moving else None)


FAMILY = Family(mistral.ops, rotates=True, ends=ends, in_vllm=True)
