"""Times the FP4 experts beside transformers' bf16 ones, on a GPU: python benchmarks/experts.py

Every result is checked before it is timed. docs/performance.md has the method.
"""

import argparse
import copy
from functools import partial
from statistics import geometric_mean

import torch
from torch import Tensor, nn
from transformers import GptOssConfig, Qwen3MoeConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import fp4kit
from fp4kit.kernels.timing import microseconds

MODELS = {
    "gpt-oss-20b": (GptOssExperts, GptOssConfig(num_local_experts=32)),
    "Qwen3-30B-A3B": (Qwen3MoeExperts, Qwen3MoeConfig()),
}
DECODE, PREFILL = (1, 4, 16, 64), 2048
BYTES_PER_MICROSECOND = 3.1e6  # an H100's memory
BITS = {"mxfp4": 4.25, "nvfp4": 4.5}
COPIES, CALLS = 4, 16


def random_inputs(config: object, experts: int, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Uniform routing."""
    x = torch.randn(tokens, config.hidden_size, device="cuda").bfloat16()
    scores, chosen = torch.randn(tokens, experts, device="cuda").topk(config.num_experts_per_tok)
    return x, chosen, scores.softmax(-1).bfloat16()


def time_bf16(dense: nn.Module, inputs: list[tuple[Tensor, ...]]) -> float:
    """The faster of transformers' two implementations that run in a graph."""
    times = []
    for name in ("grouped_mm", "batched_mm")[: 2 if len(inputs[0][0]) <= 4 else 1]:
        dense.config._experts_implementation = name
        times.append(microseconds([partial(dense, *each) for each in inputs]))
    return min(times)


def measure(name: str, format: str) -> None:
    kind, config = MODELS[name]
    with torch.device("cuda"):
        holder = nn.Sequential(kind(config).bfloat16())
    for parameter in holder.parameters():
        parameter.normal_(std=0.02)
    fp4kit.patch_model(holder, format, method="nearest")
    # Four copies and changing routes keep L2 cold, also at one token.
    modules = [copy.deepcopy(holder[0]) for _ in range(COPIES)]
    dense = fp4kit.dequantize_model(holder)[0]
    experts = dense.num_experts
    expert_bytes = (dense.gate_up_proj[0].numel() + dense.down_proj[0].numel()) * BITS[format] / 8

    shares = []
    for tokens in (*DECODE, PREFILL):
        inputs = [random_inputs(config, experts, tokens) for _ in range(CALLS)]
        bf16 = time_bf16(dense, inputs)
        wanted = dense(*inputs[0]).float()
        error = (modules[0](*inputs[0]) - wanted).norm() / wanted.norm()
        if not error < 0.015:
            raise RuntimeError(f"off by {error:.2g} at {name} {format} {tokens}")
        ours = microseconds([partial(modules[i % COPIES], *each) for i, each in enumerate(inputs)])
        routed = sum(len(chosen.unique()) for _, chosen, _ in inputs) / CALLS
        shares.append(routed * expert_bytes / BYTES_PER_MICROSECOND / ours)
        share = f"{shares[-1]:.0%}" if tokens in DECODE else ""
        times = f"{ours:.1f} | {bf16:.0f} | {bf16 / ours:.2f}x"
        print(f"| {name} | {format} | {tokens} | {times} | {share} |", flush=True)
    print(f"| {name} | {format} | 1 to 64 | | | | {geometric_mean(shares[:-1]):.0%} |")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Shape | Format | Tokens | fp4kit, us | bf16, us | Over bf16 | Of the floor |")
    print("|---" * 7 + "|")
    for name in MODELS:
        for format in BITS:
            measure(name, format)


if __name__ == "__main__":
    main()
