"""The model's side of a request: one call of `generate`."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..finite import FiniteCheck, checks_each_step
from .cache import PromptCache, takes_a_cache
from .context import Context
from .errors import ApiError, as_api_error
from .job import AnswerJob, Report
from .logits import Adjustments
from .stops import Detokenizer, StopFilter

DEFAULT_MAX_TOKENS = 1024
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_logits", "output_scores")


class Answer:
    """The streamer of `generate`. It collects the tokens, and passes on those before a stop."""

    def __init__(
        self, stops: StopFilter, on_first: Callable[[int], None], streamer: Any | None
    ) -> None:
        self._stops, self._on_first, self._streamer = stops, on_first, streamer
        self._awaits_prompt = True
        self.generated: list[int] = []  # including the tokens of a stop string
        self.tokens: list[int] = []

    def put(self, tokens: Tensor) -> None:
        if self._awaits_prompt:
            self._awaits_prompt = False
        else:
            self.extend(tokens.flatten().tolist())

    def extend(self, tokens: list[int]) -> None:
        released = []
        for token in tokens:
            if self._stops.has_stopped:
                break
            if not self.generated:
                self._on_first(token)
            self.generated.append(token)
            released += self._stops.push(token)
        self._pass_on(released)

    def end(self) -> None:
        self._pass_on(self._stops.flush())

    def should_stop(self, sequences: Tensor, *_: object, **__: object) -> Tensor:
        """A step late, as the streamer gets a token after the criteria do."""
        return torch.full((len(sequences),), self._stops.has_stopped, device=sequences.device)

    def _pass_on(self, tokens: list[int]) -> None:
        self.tokens += tokens
        if self._streamer is not None:  # also with no tokens: it raises if the client hung up
            self._streamer.put(torch.tensor(tokens, dtype=torch.long))


class Generator:
    """Answers one job at a time.

    Args:
        send: takes a job's ticket and its report.
        cache_argument: the name under which `generate` takes a cache, or None to keep none.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        send: Callable[[tuple[int, Report]], None],
        cache_argument: str | None,
    ) -> None:
        self._model, self._generate, self._tokenizer = model, model.generate, tokenizer
        self._send, self._cache_argument = send, cache_argument
        self._text_config = model.config.get_text_config(decoder=True)
        self._context = Context(model.config)
        self._cache = PromptCache(model.config) if cache_argument else None
        self._checks_logits = checks_each_step(model)

    def __call__(
        self, job: AnswerJob, input_ids: Tensor, streamer: Any = None, **others: Any
    ) -> Tensor:
        """The prompt and its answer, as `generate` gives them. `others` go on to that."""
        if streamer is not None:
            streamer.put(input_ids.cpu())
        report = Report(prompt_tokens=input_ids.shape[1])
        try:
            tokens = self._answer(job, report, input_ids, streamer, others)
        except Exception as error:
            if self._cache:
                self._cache.clear()
            self._send((job.ticket, Report.of_failure(as_api_error(error))))
            raise
        self._send((job.ticket, report))
        if streamer is not None:
            streamer.end()
        return torch.cat([input_ids, input_ids.new_tensor([tokens])], 1)

    def _answer(
        self,
        job: AnswerJob,
        report: Report,
        input_ids: Tensor,
        streamer: Any,
        others: dict[str, Any],
    ) -> list[int]:
        prompt = input_ids[0].tolist()
        self._check_tokens(job, prompt)
        config = self._config(job, len(prompt))
        has_beams = (config.num_beams or 1) > 1
        if has_beams and streamer is not None:
            raise ApiError("generation_config", "beam search cannot stream")
        start = 1 if self._model.config.is_encoder_decoder else len(prompt)
        check, stops = FiniteCheck(input_ids.device), StopFilter(self._tokenizer, prompt, job.stop)

        def on_first(token: int) -> None:
            check.verify()
            report.lead = self._dropped_space(prompt, token)
            self._send((job.ticket, report))

        answer = Answer(stops, on_first, streamer)
        processors: list[Any] = []
        criteria = list(others.pop("stopping_criteria", ()))
        if self._checks_logits:
            processors.append(check)
            criteria.append(check.should_stop)
        if job.logit_bias or job.frequency_penalty or job.presence_penalty:
            processors.append(Adjustments(job, start))
        if job.stop:
            criteria.append(answer.should_stop)
        others |= {"logits_processor": processors, "stopping_criteria": criteria}

        if job.seed is not None:
            torch.manual_seed(job.seed)
        with check.verifying():
            sequence = self._run(input_ids, config, report, None if has_beams else answer, others)
        if has_beams:
            answer.extend(sequence[start:])
            answer.end()
        if not answer.tokens:  # then the tail has the answer's first space, or a stop string does
            report.lead = report.lead if stops.tail.startswith(report.lead) else ""
            stops.tail = stops.tail.removeprefix(report.lead)

        report.completion_tokens, report.tail = len(answer.generated), stops.tail
        ends = (
            config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        )
        has_ended = stops.has_stopped or answer.generated[-1] in ends
        if not has_ended and len(answer.generated) >= config.max_new_tokens:
            report.finish_reason = "length"
        return answer.tokens

    def _run(
        self, input_ids: Tensor, config: Any, report: Report, streamer: Any, others: dict[str, Any]
    ) -> list[int]:
        """Calls `generate`, from the last request's cache if that holds the start of the prompt."""
        inputs = {name for name, value in others.items() if isinstance(value, Tensor)}
        marks = inputs & {"token_type_ids", "mm_token_type_ids"}
        is_multimodal = hasattr(self._model.config, "text_config")
        if is_multimodal and inputs - marks <= {"attention_mask"}:
            # The processor has marked every token as text, which the model assumes anyway.
            others = {name: value for name, value in others.items() if name not in marks}
            inputs -= marks
        kept, argument = self._cache, str(self._cache_argument)
        # Tokens alone do not tell two pictures apart.
        if kept and not (takes_a_cache(config) and inputs <= {"attention_mask"}):
            kept.clear()
            kept = None
        if kept:
            cache, report.cached_tokens = kept.take(input_ids[0].tolist())
            others = others | ({} if cache is None else {argument: cache})
        config.return_dict_in_generate = kept is not None
        output = self._generate(
            input_ids=input_ids, generation_config=config, streamer=streamer, **others
        )
        sequence = (output.sequences if kept else output)[0].tolist()
        if kept:
            kept.keep(getattr(output, argument), sequence, input_ids.shape[1])
        return sequence

    def _check_tokens(self, job: AnswerJob, prompt: list[int]) -> None:
        if not prompt:
            raise ApiError(job.prompt_field, "the prompt is empty")
        size = self._text_config.vocab_size
        for token, _ in job.logit_bias:
            if token >= size:
                raise ApiError("logit_bias", f"token {token} is not among the model's {size}")

    def _config(self, job: AnswerJob, prompt_length: int) -> Any:
        """The model's settings under the job's, with no more tokens than the context holds."""
        config = copy.deepcopy(self._model.generation_config)
        limit = max(config.max_new_tokens or 0, DEFAULT_MAX_TOKENS)
        limit = job.options.get("max_new_tokens", limit)
        room = self._context.room(job.prompt_field, prompt_length, job.options.get("max_length"))
        limit = min(limit, room or limit)
        ours = {"max_new_tokens": limit, "max_length": None} | dict.fromkeys(_OUTPUTS, False)
        vars(config).update(job.options | ours)
        return config

    def _dropped_space(self, prompt: list[int], token: int) -> str:
        if self._model.config.is_encoder_decoder:  # its answer does not go on from the prompt
            return ""
        detokenizer = Detokenizer(self._tokenizer, prompt)
        return " " if detokenizer.step(token) == " " + detokenizer.decode([token]) else ""
