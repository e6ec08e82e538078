"""A plugin that runs vLLM's FP4 models on our fused step or kernels, if FP4KIT_VLLM=1 is set."""

import os

SWITCH = "FP4KIT_VLLM"
STEP_SWITCH = "FP4KIT_VLLM_STEP"  # 0 leaves the model's forward to vLLM, and swaps only products


def register() -> None:
    """vLLM calls this in each of its processes, wherever fp4kit is installed beside it."""
    if is_on(SWITCH, default=False):
        from .hooks import install

        install()


def is_on(switch: str, default: bool) -> bool:
    value = os.environ.get(switch, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{switch} must be 1 or 0, not {value!r}")
    return value == "1" if value else default
