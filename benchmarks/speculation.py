"""What drafts and the shortlist head gain: python benchmarks/speculation.py [MODEL ...]

docs/performance.md has the method.
"""

import argparse
import math
import time
import warnings
from collections import Counter
from itertools import product
from statistics import geometric_mean
from unittest import mock

import torch
from decode import rate
from prompts import PROMPTS
from shapes import fp4_model
from transformers import AutoTokenizer

import fp4kit
from fp4kit.kernels.step import multiply, rescore
from fp4kit.plugin.generate.hooks import engine_of
from fp4kit.runtime import Step
from fp4kit.runtime.drafts import Speculation, sizes

REAL = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")]
NEW_TOKENS = 256
GREEDY, WARM = {"do_sample": False}, {"do_sample": True, "temperature": 0.7}
# Random weights loop when greedy. Drawn from the whole vocabulary, no draft is ever right.
UNGUESSABLE = {"do_sample": True, "top_k": 0}


def encode(tokenizer, prompts: dict[str, list[str]]) -> dict[str, list[torch.Tensor]]:
    def one(prompt: str) -> torch.Tensor:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        return torch.tensor([ids], device="cuda")

    return {kind: list(map(one, texts)) for kind, texts in prompts.items()}


def answers(model, prompts: list[torch.Tensor], options: dict) -> tuple[Counter, list]:
    """The sums over whole calls, their prompts included, and the texts."""
    sums, texts, close = Counter(), [], Speculation.close

    def count_steps(speculation: Speculation, used: int):
        sums["steps"] += speculation.steps + 1
        return close(speculation, used)

    for ids in prompts:
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        with mock.patch.object(Speculation, "close", count_steps):
            torch.manual_seed(0)
            start = time.perf_counter()
            made = model.generate(
                **inputs, max_new_tokens=NEW_TOKENS, return_dict_in_generate=True, **options
            )
            new = made.sequences[0, ids.shape[1] :].tolist()
            seconds = time.perf_counter() - start
        grams = [tuple(new[i : i + 8]) for i in range(len(new) - 7)]
        repeats = len(grams) - len(set(grams))
        sums.update(tokens=len(new), seconds=seconds, grams=len(grams), repeats=repeats)
        texts.append(made.sequences)
    return sums, texts


def by_kind(model, prompts: dict, options: dict) -> dict[str, tuple[Counter, list]]:
    """The second of two runs, so that every graph has been captured."""
    runs = [{kind: answers(model, ids, options) for kind, ids in prompts.items()} for _ in "12"]
    return runs[1]


def real(name: str) -> None:
    model = fp4kit.load(name, "nvfp4", torch.bfloat16, "cuda")
    prompts = encode(AutoTokenizer.from_pretrained(name), PROMPTS)
    plain = by_kind(fp4kit.optimize_decode(model), prompts, GREEDY)
    fp4kit.optimize_decode(model, speculate=True)
    greedy, warm = (by_kind(model, prompts, options) for options in (GREEDY, WARM))
    print(f"\n{name}\n\n| Kind | Plain, tokens/s | With drafts | Gain | Tokens a step |", end="")
    print(" Repeated 8-grams | Tokens a step at 0.7 | Repeated |\n" + "|---" * 8 + "|")
    gains = []
    for kind in prompts:
        before, after = (
            run[kind][0]["tokens"] / run[kind][0]["seconds"] for run in (plain, greedy)
        )
        gains.append(after / before)
        cells = [
            f"{sums['tokens'] / sums['steps']:.2f} | {sums['repeats'] / sums['grams']:.0%}"
            for sums in (greedy[kind][0], warm[kind][0])
        ]
        print(f"| {kind} | {before:.0f} | {after:.0f} | {gains[-1]:.2f} | {' | '.join(cells)} |")
    print(f"Geometric mean of the gains: {geometric_mean(gains):.2f}")
    misses(model, [text for run in (plain, warm) for _, texts in run.values() for text in texts])


def misses(model, texts: list[torch.Tensor]) -> None:
    """How many of the dense head's best tokens lie off the shortlist."""
    engine = engine_of(model)
    engine.ready_shortlist()
    head, missed = engine.fused.step.head, []
    for text in texts:
        x = model.model(text).last_hidden_state[0]
        scores = torch.cat(
            [rescore(multiply(y, head.rough), y, head.layer.part) for y in x.split(64)]
        )
        missed.append(scores.gather(1, model.lm_head(x).topk(64).indices).isinf())
    missed = torch.cat(missed).float()
    shares = ", ".join(f"top {k}: {missed[:, :k].mean():.5%}" for k in (1, 20, 64))
    print(f"Off the shortlist, at {len(missed)} positions: {shares}", flush=True)


def costs(name: str) -> None:
    model = fp4kit.optimize_decode(fp4_model(name))
    rows = {"Greedy": rate(model, 1, 128), "Sampled": rate(model, 1, 128, **UNGUESSABLE)}
    lookup = rate(model, 1, 128, prompt_lookup_num_tokens=7, **UNGUESSABLE)
    rows["Sampled, prompt lookup with nothing to copy"] = lookup
    fp4kit.optimize_decode(model, speculate=True)
    rows["Sampled, no draft accepted"] = rate(model, 1, 128, **UNGUESSABLE)
    held, step = {}, engine_of(model).fused.step
    for size in sizes.ROWS:
        with mock.patch.object(sizes.Sizer, "rows", lambda _, size=size: size):
            held[size] = rate(model, 1, 128, **UNGUESSABLE)
    rows |= {f"Sampled, held to {size} rows": found for size, found in held.items()}
    rows["Greedy, shortlist"] = rate(fp4kit.optimize_decode(model, head="shortlist"), 1, 128)
    print(f"\n{name}'s shape\n\n| Decoding | Steps/s | Time over a sampled step |\n|---|---|---|")
    for label, found in rows.items():
        print(f"| {label} | {found:.0f} | {rows['Sampled'] / found:.3f} |", flush=True)
    print("For step_costs, launch={:.1f} and doubling={} fit best".format(*fit_costs(step, held)))


def fit_costs(step: Step, rates: dict[int, float]) -> tuple[float, int]:
    def miss(constants: tuple[float, int]) -> float:
        estimates = sizes.step_costs(step, 1, *constants)
        return sum(math.log(estimates[size] * rates[size] / 1e6) ** 2 for size in rates)

    return min(product((tenths / 10 for tenths in range(15, 35)), range(50, 200, 10)), key=miss)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=REAL, help="real ones, with a chat template")
    parser.add_argument("--shape", default="Llama-3.1-8B", help="for the costs, or '' for none")
    arguments = parser.parse_args()
    warnings.filterwarnings("error", "fp4kit.*(decode|generate)")
    print(torch.cuda.get_device_name())
    for name in arguments.models:
        real(name)
    if arguments.shape:
        costs(arguments.shape)


if __name__ == "__main__":
    main()
