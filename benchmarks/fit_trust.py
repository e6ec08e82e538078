"""Fits TRUST, in runtime/drafts/board.py, to a model's answers: python benchmarks/fit_trust.py

A tree is best if its drafts are ranked by their true chances. So this notes what each source
proposes while the model speculates, and finds the trusts that best predict which drafts are right.
It needs no GPU.
"""

import argparse
from collections.abc import Iterator
from unittest import mock

import numpy as np
import torch
from prompts import OTHERS
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp4kit.kernels.step.drafts import LONGEST_MATCH, Memory
from fp4kit.plugin import families
from fp4kit.runtime import Feed, References, Step
from fp4kit.runtime.drafts import Choosing, Speculator, references, sizes
from fp4kit.runtime.drafts.board import TRUST

NEW_TOKENS, ROWS = 256, 16


def answer(step: Step, speculator: Speculator, prompt: list[int], end: int) -> tuple[int, int]:
    """Decodes greedily, and counts the tokens and the steps."""
    cache, past = step.new_cache(1), len(prompt) - 1
    starts = np.zeros((len(step.groups), past), int)
    References(step)(
        Feed(cache, torch.tensor(prompt[:-1]), np.array([past]), np.arange(past), starts)
    )
    run = speculator.begin(cache, torch.tensor([prompt]), np.array([past]), NEW_TOKENS, Choosing())
    with mock.patch.object(sizes.Sizer, "rows", lambda _: ROWS):
        tokens = 1
        while run.take(np.array([True])) != end and tokens < NEW_TOKENS:
            tokens += 1
    return tokens, run.steps


def proposals(memory: Memory, new: list[int]) -> Iterator[list[float]]:
    """For each draft of the `new` tokens: its chance by each source alone, and if it was right."""
    text = memory.text[0, : memory.ends[0]].numpy()
    path = (-1,) * LONGEST_MATCH + tuple(text[-LONGEST_MATCH:].tolist())
    for token in new:
        sources = [references.children(memory, one, 0, text, path) for one in torch.eye(len(TRUST))]
        for draft in sources[0]:
            yield [*(source[draft] for source in sources), draft == token]
        path += (token,)


def log_loss(trust: Tensor, rows: Tensor) -> Tensor:
    alone, is_right = rows[:, :-1] * trust, rows[:, -1]
    table, match = alone[:, :2].amax(1), alone[:, 2:].sum(1)
    return torch.nn.functional.binary_cross_entropy(match + table * (1 - match), is_right)


def fit(rows: Tensor) -> Tensor:
    logits = torch.zeros(len(TRUST), requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.05)
    for _ in range(500):
        optimizer.zero_grad()
        log_loss(logits.sigmoid(), rows).backward()
        optimizer.step()
    return logits.detach().sigmoid()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    name = parser.parse_args().model
    tokenizer = AutoTokenizer.from_pretrained(name)
    reading = families.read(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    for rope in reading.ropes:
        rope.follow(0)
    step = reading.step
    speculator = Speculator(References(step), len(tokenizer), tokenizer.bos_token_id)
    rows, accept = [], references.accept

    def accept_and_note(memory: Memory, *results: Tensor) -> None:
        before = Memory._make(each.clone() for each in memory)
        accept(memory, *results)
        rows.extend(proposals(before, memory.text[0, before.ends[0] : memory.ends[0]].tolist()))

    tokens = steps = 0
    with torch.no_grad(), mock.patch.object(references, "accept", accept_and_note):
        for prompt in tqdm(OTHERS):
            chat = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            counts = answer(step, speculator, ids, tokenizer.eos_token_id)
            tokens, steps = tokens + counts[0], steps + counts[1]
    print(f"{tokens / steps:.3f} tokens a step, with trees of {ROWS} rows and today's trusts")
    seen = torch.tensor(rows)
    for label, trust in (("Today's", torch.tensor(TRUST)), ("Fitted", fit(seen))):
        values = ", ".join(f"{each:.2f}" for each in trust)
        print(f"{label}: ({values}), with a log loss of {log_loss(trust, seen):.4f}")


if __name__ == "__main__":
    main()
