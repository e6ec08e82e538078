"""Each family's share of its memory floor, through model.generate: python benchmarks/families.py

docs/performance.md has the method.
"""

import argparse
import warnings
from functools import partial

import torch
from decode import BYTES_PER_SECOND, check, generate, rate
from shapes import MODELS, fp4_model, step_bytes

import fp4kit
from fp4kit.kernels.timing import host_race

HEADER = (
    "| Shape | Tokens/s | Of the floor | At batch 16 | First token at 128, ms | At 2048 |\n"
    "|---|---|---|---|---|---|"
)


def with_lora(model, rank: int):
    """On every linear layer but the head, in float32, as peft makes it."""
    import peft

    config = peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.02)
    return model


def prepared(name: str, lora: int = 0):
    """The model, with every graph captured, and its floor in tokens/s."""
    model = fp4_model(name)
    model = fp4kit.optimize_decode(with_lora(model, lora) if lora else model)
    check(model)
    for batch, prompt in ((1, 128), (16, 128), (1, 2048)):
        generate(model, batch, prompt, 2)
    return model, BYTES_PER_SECOND / step_bytes(model)


def row(label: str, model, floor: float) -> str:
    alone, batched = rate(model, 1, 128), rate(model, 16, 128, tokens=32)
    firsts = [[partial(generate, model, 1, prompt, 1)] for prompt in (128, 2048)]
    short, long = (1e3 * each for each in host_race(firsts, per_round=1, rounds=5))
    rates = f"{alone:.0f} | {alone / floor:.0%} | {batched:.0f}"
    return f"| {label} | {rates} | {short:.1f} | {long:.1f} |"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--lora", type=int, default=0, help="the rank of an unmerged adapter")
    arguments = parser.parse_args()
    warnings.filterwarnings("error", "fp4kit")  # a slower path must not pass for the fast one
    rows = [row(name, *prepared(name, arguments.lora)) for name in arguments.models]
    print(torch.cuda.get_device_name(), HEADER, *rows, sep="\n")


if __name__ == "__main__":
    main()
