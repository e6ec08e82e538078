"""Qwen3.5 and 3.6 with routed experts."""

from . import qwen3_5

FAMILY = qwen3_5.FAMILY._replace(in_vllm=False)
