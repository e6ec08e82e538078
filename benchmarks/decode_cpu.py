"""decode.py on a CPU, where the FP4 model runs beside its dense forms, eagerly."""

import copy
from functools import partial

import torch
import transformers
from shapes import dense_model

import fp4kit
from fp4kit.kernels.timing import host_race

PROMPT, NEW_TOKENS = 8, 32


def generate(model: transformers.PreTrainedModel, count: int) -> list[list[int]]:
    ids = torch.arange(PROMPT, device=model.device)[None]
    return model.generate(ids, min_new_tokens=count, max_new_tokens=count, do_sample=False).tolist()


def compare(shape: str) -> None:
    wide = dense_model(shape, "cpu").float()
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
    print(f"{shape} on the CPU, {torch.get_num_threads()} threads\n")
    print("| Weights | Tokens/s | Over the faster dense form |\n|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.1f} | {rate / max(rates['float32'], rates['bf16']):.2f}x |")
