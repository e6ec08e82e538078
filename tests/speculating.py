"""Compares a call with drafts to plain decoding."""

import families
import torch
from decoding import assert_alike, cache_of, forced, next_turn, prompts

SHAPES = {
    "llama": {},
    "mistral": {"family": "mistral", "sliding_window": 5},
    "gpt_oss": {"family": "gpt_oss", "num_local_experts": 2},
    **{
        name: families.shape(name)
        for name in ("qwen3_5", "nemotron_h", "glm4_moe_lite", "gemma4", "gemma4_shared")
    },
}


def generate(model, inputs, **options):
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    options = {"max_new_tokens": 60, "return_dict_in_generate": True} | options
    return model.generate(**inputs, **options)


def assert_greedy(found, plain, inputs, **options):
    """On a GPU the plain model must agree but for near-ties."""
    if not found.sequences.is_cuda:
        assert torch.equal(found.sequences, generate(plain, inputs, **options).sequences)
        return
    text, start = found.sequences.cpu(), inputs["input_ids"].shape[1]

    def follow(ids, scores):
        ours, last = text[:, ids.shape[1], None], ids[:, start:]
        is_padding = (last == options.get("eos_token_id", -1)).any(1, keepdim=True)
        assert (is_padding | (scores.gather(1, ours) > scores.amax(1, True) - 0.03)).all()
        return torch.zeros_like(scores).scatter(1, ours, 1)

    options["logits_processor"] = [*options.get("logits_processor", ()), follow]
    assert torch.equal(generate(plain, inputs, **options).sequences, text)


def assert_cache_goes_on(fast, plain, inputs, said):
    """The next turn from the returned cache is that from the whole text."""
    assert cache_of(said).get_seq_length() == said.sequences.shape[1] - 1
    turn = next_turn(inputs, said, prompts([3] * len(said.sequences), "cpu"))
    tokens = torch.randint(256, (len(said.sequences), 2))
    found = forced(without_trees(fast), turn, tokens, past_key_values=cache_of(said))
    assert_alike(found, forced(plain, turn, tokens))


def without_trees(model):
    vars(model).pop("_fp4kit_decoding")
    return model
