"""Whether vLLM on our step answers as `generate` does: python benchmarks/agreement.py CHECKPOINT

32 clients at once share a cache that is too small for them, and then 32 hang up.
"""

import argparse
import re
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import torch
from prompts import PROMPTS
from serve import NAME, connect, serving
from transformers import AutoTokenizer

import fp4kit

CLIENTS, NEW_TOKENS, CONTEXT = 32, 128, 2048
FLAGS = [f"--max-model-len={CONTEXT}", "--block-size=32", "--num-gpu-blocks-override=80"]
MOST_GAP = 2  # times the largest that `generate` itself leaves


def questions(tokenizer) -> list[list[int]]:
    texts = list(chain(*PROMPTS.values()))
    texts += [f"Answer at length. {text}" for text in texts]
    chats = [[{"role": "user", "content": text}] for text in texts[:CLIENTS]]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def answer(port: int, prompt: list[int]) -> list[int]:
    with connect(port) as client:
        options = {"max_tokens": NEW_TOKENS, "extra_body": {"return_token_ids": True}}
        made = client.completions.create(model=NAME, prompt=prompt, temperature=0, **options)
    return made.choices[0].token_ids


def hang_up(port: int, prompt: list[int]) -> None:
    """After the first token of an answer that would go on for long."""
    options = {"max_tokens": CONTEXT - len(prompt), "extra_body": {"ignore_eos": True}}
    with (
        connect(port) as client,
        client.completions.create(model=NAME, prompt=prompt, stream=True, **options) as stream,
    ):
        next(stream)


def metric(port: int, name: str) -> float:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        return sum(
            map(float, re.findall(rf"^vllm:{name}{{.*}} (.+)$", response.read().decode(), re.M))
        )


def gap(model, prompt: list[int], tokens: list[int]) -> float:
    """The most by which one of the tokens falls short of the best logit."""
    ids = torch.tensor([prompt + tokens], device=model.device)
    logits = model(ids[:, :-1]).logits[0, len(prompt) - 1 :].float()
    return (logits.amax(1, True) - logits.gather(1, ids.T[len(prompt) :])).max().item()


def alone(model, prompt: list[int]) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    return model.generate(ids, max_new_tokens=NEW_TOKENS, **options)[0, len(prompt) :].tolist()


@torch.no_grad()
def compare(port: int, folder: str, prompts: list[list[int]]) -> None:
    with ThreadPoolExecutor(len(prompts)) as clients:
        served = list(clients.map(lambda prompt: answer(port, prompt), prompts))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = fp4kit.optimize_decode(fp4kit.load(folder, None, torch.bfloat16, device))
    direct = [alone(model, prompt) for prompt in prompts]
    exact = fp4kit.dequantize_model(fp4kit.load(folder, None, torch.float32, device))
    theirs, ours = (
        max(gap(exact, *pair) for pair in zip(prompts, answers, strict=True))
        for answers in (served, direct)
    )
    same = sum(a == b for a, b in zip(served, direct, strict=True))
    print(
        f"{same} of {len(prompts)} answers are the same, of {sum(map(len, served))} tokens in all"
    )
    print(f"Furthest below float32's best logit: {theirs:.3f} in vLLM, {ours:.3f} in generate")
    ends = torch.tensor(model.generation_config.eos_token_id or []).flatten().tolist()
    if any(len(tokens) < NEW_TOKENS and tokens[-1] not in ends for tokens in served):
        raise RuntimeError("an answer is cut short")
    if not theirs <= MOST_GAP * ours:
        raise RuntimeError("vLLM took a token that is no near-tie")


def check_memory(port: int, prompts: list[list[int]]) -> None:
    preempted, before = (
        metric(port, f"{n}_total") for n in ("num_preemptions", "generation_tokens")
    )
    with ThreadPoolExecutor(len(prompts)) as clients:
        list(clients.map(lambda prompt: hang_up(port, prompt), prompts))
    time.sleep(1)
    made = metric(port, "generation_tokens_total")
    answer(port, prompts[0])  # vLLM brings its gauges up to date only after a step
    used = metric(port, "kv_cache_usage_perc")
    print(f"{preempted:.0f} preemptions. Clients that hung up got {made - before:.0f} tokens")
    print(f"After one more answer, {used:.0%} of the cache is in use")
    if not preempted or used:
        raise RuntimeError("the cache was never full, or is not free again")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a small FP4 model with a chat template")
    parser.add_argument("vllm_flags", nargs="*")
    arguments = parser.parse_args()
    prompts = questions(AutoTokenizer.from_pretrained(arguments.checkpoint))
    with serving("vllm", arguments.checkpoint, FLAGS + arguments.vllm_flags) as port:
        compare(port, arguments.checkpoint, prompts)
        check_memory(port, prompts)


if __name__ == "__main__":
    main()
