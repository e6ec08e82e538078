"""Loads a model for decoding, streams its answer to a prompt or a chat, and times it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from torch import Tensor
from transformers import TextStreamer

from ..plugin.generate import optimize_decode
from ..plugin.hub.adapter import attach_adapter
from ..plugin.hub.load import load
from ..plugin.patch.selection import Formats
from .finite import FiniteCheck, checks_each_step

Message = dict[str, str]


@dataclass(frozen=True)
class StreamedAnswer:
    text: str
    tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # from the second token on, whose step compiles the kernels


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # the prompt's, then each token's
        self.answer: list[int] = []

    def put(self, value: Tensor) -> None:
        if self.times:
            self.answer += value.flatten().tolist()
        self.times.append(time.perf_counter())
        super().put(value)


def load_for_decoding(
    name: str,
    format: Formats | None,
    dtype: str,
    device: str | None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    adapter: str | None = None,
    speculate: bool = False,
) -> Any:
    model = load(
        name, format, dtype, device, revision=revision, trust_remote_code=trust_remote_code
    )
    if not model.can_generate():
        raise ValueError(f"{name} is a {type(model).__name__}, which cannot generate text")
    if adapter is not None:
        attach_adapter(model, adapter, revision)
    return optimize_decode(model, speculate) if model.device.type == "cuda" else model


def _encode(tokenizer: Any, prompt: str, history: Sequence[Message]) -> Any:
    if not prompt:
        raise ValueError("the prompt is empty")
    if not tokenizer.chat_template:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    else:
        chat = [*history, {"role": "user", "content": prompt}]
        try:
            inputs = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        except TemplateError as error:
            raise ValueError(
                f"the chat template in {tokenizer.name_or_path} (chat_template.jinja or "
                f"tokenizer_config.json) fails: {error}"
            ) from None
    if not inputs["input_ids"].numel():
        raise ValueError("the tokenizer, or its chat template, makes no tokens of the prompt")
    return inputs


def stream_answer(
    model: Any,
    tokenizer: Any,
    prompt: str,
    max_new_tokens: int,
    temperature: float = 0.0,
    history: Sequence[Message] = (),
) -> StreamedAnswer:
    """Print the answer as it comes. The prompt goes through the chat template, if there is one."""
    inputs = _encode(tokenizer, prompt, history)
    if (largest := int(inputs["input_ids"].max())) >= model.get_input_embeddings().weight.shape[0]:
        raise ValueError(
            f"the prompt has the token {tokenizer.convert_ids_to_tokens(largest)!r}, which "
            "tokenizer.json adds beyond vocab_size in config.json"
        )
    settings: dict[str, Any] = {"temperature": temperature} if temperature else {}
    check = FiniteCheck(model.device)
    if checks_each_step(model):
        settings |= {"logits_processor": [check], "stopping_criteria": [check.should_stop]}
    streamer = _TimedStreamer(tokenizer)
    with check.verifying():
        model.generate(
            **inputs.to(model.device),
            max_new_tokens=max_new_tokens,
            do_sample=bool(temperature),
            streamer=streamer,
            **settings,
        )
    start, first, *rest = streamer.times
    rate = (len(rest) - 1) / (rest[-1] - rest[0]) if len(rest) > 1 else None
    text = tokenizer.decode(streamer.answer, skip_special_tokens=True)
    return StreamedAnswer(text, 1 + len(rest), first - start, rate)
