"""Times through model.generate, on random weights: python benchmarks/decode.py

docs/performance.md has the method.
"""

import argparse
import copy
import time
import warnings
from collections import Counter
from functools import partial

import decode_cpu
import torch
from shapes import MODELS, dense_model, fp4_model, step_bytes
from transformers import DynamicCache

import fp4kit
from fp4kit.kernels.timing import host_race
from fp4kit.plugin.layers.packed import PackedModule
from fp4kit.plugin.layers.transform import Transform

NEW_TOKENS = 128
BYTES_PER_SECOND = 3.1e12  # of an H100
CASES = [(1, 128), (16, 128), (64, 128), (1, 4096), (256, 128)]  # batch, prompt
LATENCIES = [([128], 1), ([2048], 1), ([4096] + [64] * 15, 1), ([128], 32)]  # prompts, new tokens
SAMPLING = {
    "temperature, top-k, top-p, penalty": {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
    "temperature, top-p": {"top_k": 0, "top_p": 0.9},
}


def generate(model, batch: int, prompt: int, count: int, **options: object) -> list[list[int]]:
    ids = torch.arange(batch * prompt, device="cuda").view(batch, prompt) % 10_000
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, max_new_tokens=count, **options)[:, -1].tolist()


def rate(model, batch: int, prompt: int, tokens: int = NEW_TOKENS, **options: object) -> float:
    """A run of one token is all prefill, so the difference is all decode."""
    runs = [[partial(generate, model, batch, prompt, n, **options)] for n in (1, 1 + tokens)]
    short, long = host_race(runs, per_round=1, rounds=3)
    return batch * tokens / (long - short)


def latencies(model) -> None:
    print("\n| Prompts | New tokens | ms |\n|---|---|---|")
    for lengths, count in LATENCIES:
        mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
        inputs = {"input_ids": torch.randint(10_000, mask.shape), "attention_mask": mask.long()}
        inputs = {name: value.cuda() for name, value in inputs.items()}
        call = partial(model.generate, **inputs, max_new_tokens=count)
        (seconds,) = host_race([[call]], per_round=1, rounds=9)
        sizes = " and ".join(f"{n} of {length}" for length, n in Counter(lengths).items())
        print(f"| {sizes} | {count} | {1e3 * seconds:.1f} |", flush=True)


def w4a8(model) -> None:
    call = partial(
        model.generate, torch.randint(10_000, (1, 2048), device="cuda"), max_new_tokens=1
    )
    set_all(model, "activations", "fp8")
    (seconds,) = host_race([[call]], per_round=1, rounds=9)
    set_all(model, "activations", None)
    print(f"| 1 of 2048, W4A8 | 1 | {1e3 * seconds:.1f} |", flush=True)


def check(model) -> None:
    """The fast loop must be about as close to float32 as the plain model's steps are."""
    ids = torch.arange(128, device="cuda")[None]
    options = {"max_new_tokens": 25, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(ids, attention_mask=torch.ones_like(ids), **options)  # one may be a pad
    text, cache = made.sequences[:, :-1], DynamicCache(config=model.config)
    with warnings.catch_warnings(action="ignore"):  # that float32 is slow
        wanted = copy.deepcopy(model).float()(text).logits[0, 128:]
    steps = [
        model(part, past_key_values=cache).logits[0] for part in text.split([128] + [1] * 24, 1)
    ]
    ours, plain = (
        ((torch.cat(logits[1:]) - wanted).norm(dim=1) / wanted.norm(dim=1)).mean()
        for logits in (made.logits, steps)
    )
    print(f"Mean error of a step's logits: {ours:.3f}, and {plain:.3f} for the plain model's steps")
    if not ours < 1.25 * plain:
        raise RuntimeError("the fast loop is wrong")


def fast(name: str, format: str | None, cases: list[tuple[int, int]], rotate: bool) -> None:
    model = fp4kit.optimize_decode(fp4_model(name, format))
    torch.cuda.synchronize()
    start = time.perf_counter()
    generate(model, 1, 128, NEW_TOKENS)
    print(f"First call, of {NEW_TOKENS} tokens: {time.perf_counter() - start:.1f} s")
    check(model)
    print(f"The floor at batch 1: {BYTES_PER_SECOND / step_bytes(model):.0f} tokens/s")
    latencies(model)
    w4a8(model)
    print("\n| Loop | Batch | Prompt | Tokens/s |\n|---|---|---|---|")
    for case in cases:
        print(f"| fp4kit, greedy | {case[0]} | {case[1]} | {rate(model, *case):.0f} |", flush=True)
    for case in (case for case in cases if case in ((1, 128), (16, 128))):
        for label, options in SAMPLING.items():
            found = rate(model, *case, do_sample=True, temperature=0.7, **options)
            print(f"| fp4kit, {label} | {case[0]} | {case[1]} | {found:.0f} |", flush=True)
    for size in (16, 32) if rotate else ():
        rotation = fp4kit.random_orthogonal(size, device="cuda")
        set_all(model, "input_transform", Transform(size**0.5 * rotation))
        print(f"| fp4kit, blocks of {size} rotated | 1 | 128 | {rate(model, 1, 128):.0f} |")
    set_all(model, "input_transform", None)
    fp4kit.patch_model(model, {"lm_head": "nvfp4"}, method="nearest")
    print(f"| fp4kit, NVFP4 head | 1 | 128 | {rate(model, 1, 128):.0f} |", flush=True)


def set_all(model, name: str, value: object) -> None:
    for layer in model.modules():
        if isinstance(layer, PackedModule):
            setattr(layer, name, value)


def dense(name: str, cases: list[tuple[int, int]]) -> None:
    """Over 32 tokens: these loops are slow."""
    model = dense_model(name)
    for label, options in (("eager", {}), ("compiled", {"cache_implementation": "static"})):
        for case in cases:
            found = rate(model, *case, tokens=32, **options)
            print(f"| bf16, {label} | {case[0]} | {case[1]} | {found:.0f} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--format", help="for all layers but the head")
    parser.add_argument("--cases", type=int, default=len(CASES), help="how many to run")
    parser.add_argument("--dense-cases", type=int, default=1, help="each compiles for a minute")
    parser.add_argument("--rotate", action="store_true", help="time run-time rotations too")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        return decode_cpu.compare(arguments.model or "SmolLM2-360M")
    name = arguments.model or "Llama-3.1-8B"
    print(f"{name} on {torch.cuda.get_device_name()}")
    warnings.filterwarnings("error", "fp4kit")  # a slower path must not pass for the fast one
    fast(name, arguments.format, CASES[: arguments.cases], arguments.rotate)
    if arguments.dense_cases:
        dense(name, CASES[: arguments.dense_cases])


if __name__ == "__main__":
    main()
