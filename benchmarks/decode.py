"""Tokens a second through model.generate, on random weights: python benchmarks/decode.py

The FP4 model runs beside its dense forms, eagerly. docs/performance.md has the method.
"""

import argparse
import copy
from functools import partial

import torch
import transformers
from timing import host_race

import fp4kit

MODELS = {
    "SmolLM2-360M": transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=960,
        intermediate_size=2560,
        num_hidden_layers=32,
        num_attention_heads=15,
        num_key_value_heads=5,
        tie_word_embeddings=True,
    ),
}
PROMPT, NEW_TOKENS = 8, 32


def generate(model: transformers.PreTrainedModel, count: int) -> list[list[int]]:
    ids = torch.arange(PROMPT, device=model.device)[None]
    return model.generate(ids, min_new_tokens=count, max_new_tokens=count, do_sample=False).tolist()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="SmolLM2-360M")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with torch.device(arguments.device):
        wide = transformers.AutoModelForCausalLM.from_config(MODELS[arguments.model]).eval()
    models = {"float32": wide, "bf16": copy.deepcopy(wide).bfloat16()}
    for format in ("nvfp4", "mxfp4"):
        models[format] = model = copy.deepcopy(models["bf16"])
        fp4kit.patch_model(model, format, method="nearest")
        ids = torch.arange(PROMPT, device=model.device)[None]
        wanted = fp4kit.dequantize_model(copy.deepcopy(model).float())(ids).logits
        if not (error := (model(ids).logits - wanted).norm() / wanted.norm()) < 0.05:
            raise RuntimeError(f"{format} is off by {error:.2g}")

    # A run of one token is all prefill, so the difference is all decode.
    runs = [[partial(generate, each, n)] for each in models.values() for n in (1, 1 + NEW_TOKENS)]
    seconds = host_race(runs, per_round=1, rounds=5)
    steps = (long - short for short, long in zip(seconds[::2], seconds[1::2], strict=True))
    rates = {name: NEW_TOKENS / time for name, time in zip(models, steps, strict=True)}
    print(f"{arguments.model} on {arguments.device}, {torch.get_num_threads()} threads\n")
    print("| Weights | Tokens/s | Over the faster dense form |\n|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.1f} | {rate / max(rates['float32'], rates['bf16']):.2f}x |")


if __name__ == "__main__":
    main()
