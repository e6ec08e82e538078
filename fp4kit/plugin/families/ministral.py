"""Ministral: a window in some layers, as in Qwen2."""

from . import qwen2
from .family import Family

FAMILY = Family(qwen2.ops, rotates=True, in_vllm=True)
