"""The fields of OpenAI's APIs. Each one works, asks for nothing, or is refused by name."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticSerializationError, to_json
from transformers import GenerationConfig

from .errors import ApiError
from .job import AnswerJob

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
_GREEDY_BELOW = 1e-5  # a lower temperature overflows the logits


def only(*idle: Any) -> AfterValidator:
    """For a feature that we lack: it may only have one of these values, which ask for nothing."""

    def check(value: Any) -> Any:
        # To Python, False is 0. But `logprobs` of 0 asks for those of the chosen tokens.
        if not any(value == each and (value is False) == (each is False) for each in idle):
            choices = "".join(f", or send {json.dumps(each)}" for each in idle)
            raise ValueError(f"this value is not supported. Leave it out{choices}")
        return value

    return AfterValidator(check)


Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-1e30, le=1e30)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        """Null means the same as a field that is left out."""
        if not isinstance(value, dict):
            return value
        return {name: each for name, each in value.items() if each is not None}


class ApiRequest(Fields):
    """What all three APIs share."""

    prompt_field: ClassVar[str]

    model: str | None = None
    stream: bool = False
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Fraction | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    user: Any = None
    # These go beyond OpenAI's fields, with the names that vLLM and transformers give them.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    generation_config: dict[str, Any] = {}

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        for name, value in body.items():
            try:
                to_json({name: value})
            except PydanticSerializationError:
                reason = "holds half of a surrogate pair, or is nested too deeply"
                raise ApiError(ascii(name)[1:-1], reason) from None
        given = {name for name, value in body.items() if value is not None}
        if unknown := given - cls.model_fields.keys():  # with transformers' status and words
            raise ApiError(None, f"Unexpected fields in the request: {unknown}", 422)
        return cls.model_validate(body)

    @field_validator("generation_config", mode="before")
    @classmethod
    def _read_generation_config(cls, text: Any) -> dict[str, Any]:
        given = json.loads(text) if isinstance(text, str) else text
        if not isinstance(given, dict):
            raise ValueError("must hold a JSON object")
        if unknown := given.keys() - GenerationConfig().to_dict().keys():
            raise ValueError(f"{min(unknown)!r} is not a field of a GenerationConfig")
        if given.get("num_return_sequences") not in (None, 1):
            raise ValueError("num_return_sequences must be 1")
        try:
            GenerationConfig(**given)
        except TypeError as error:
            raise ValueError(str(error)) from None
        return {
            name: value
            for name, value in given.items()
            if value is not None and not name.startswith(("_", "transformers_version"))
        }

    def job(self, ticket: int) -> AnswerJob:
        return AnswerJob(ticket, self.prompt_field, self._options(), self.seed)

    def _token_limit(self) -> int | None:
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        top_k = None if self.top_k is None else max(self.top_k, 0)
        sampling: dict[str, Any] = {"temperature": self.temperature, "top_p": self.top_p}
        if any(value is not None for value in sampling.values()) or top_k or self.min_p:
            sampling["do_sample"] = True
        sampling |= {"top_k": top_k, "min_p": self.min_p}
        if self.temperature is not None and self.temperature < _GREEDY_BELOW:
            sampling = {"do_sample": False}
        others = {
            "max_new_tokens": self._token_limit(),
            "repetition_penalty": self.repetition_penalty,
        }
        given = {name: value for name, value in (sampling | others).items() if value is not None}
        return self.generation_config | given


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Annotated[Any, only(False)] = None


class Completion(ApiRequest):
    """What chat and text completions share."""

    max_tokens: Count | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] = []
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[int, Field(ge=0)], Bias] = {}
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[Any, only(1)] = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def job(self, ticket: int) -> AnswerJob:
        return AnswerJob(
            *(ticket, self.prompt_field, self._options(), self.seed),
            stop=[stop for stop in self.stop if stop],
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=list(self.logit_bias.items()),
        )

    def _token_limit(self) -> int | None:
        return self.max_tokens


class TextRequest(Completion):
    """/v1/completions."""

    prompt_field = "prompt"

    prompt: Annotated[str, Field(min_length=1)]
    echo: bool = False
    best_of: Annotated[Any, only(1)] = None
    logprobs: Annotated[Any, only(False)] = None
    suffix: Annotated[Any, only("")] = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_text(cls, prompt: Any) -> Any:
        match prompt:
            case str(text) | [str(text)]:
                return text
        raise ValueError("must be one string: token ids and batches are not supported")


class Function(Fields):
    model_config = ConfigDict(extra="allow")

    name: str
    strict: Annotated[Any, only(False)] = None


class Tool(Fields):
    model_config = ConfigDict(extra="allow")

    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, tool: Any) -> Any:
        """The Responses API puts the function's fields beside `type`."""
        is_flat = isinstance(tool, dict) and "function" not in tool
        return {"type": tool.get("type"), "function": tool} if is_flat else tool


class ConversationRequest(ApiRequest):
    """What chat completions and responses share."""

    tools: list[Tool] = []
    parallel_tool_calls: bool = True
    # Labels and hints, which do not change an answer.
    metadata: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None

    moderation: Annotated[Any, only()] = None
    prompt_cache_options: Annotated[Any, only({})] = None
    prompt_cache_retention: Annotated[Any, only("in_memory")] = None
    service_tier: Annotated[Any, only("auto", "default")] = None
    tool_choice: Annotated[Any, only("auto", "none")] = None
    top_logprobs: Annotated[Any, only(0)] = None


class ChatRequest(Completion, ConversationRequest):
    """/v1/chat/completions."""

    prompt_field = "messages"

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    prediction: Any = None  # only a hint for speed, so it is ignored

    audio: Annotated[Any, only()] = None
    function_call: Annotated[Any, only("auto", "none")] = None
    functions: Annotated[Any, only([])] = None
    logprobs: Annotated[Any, only(False)] = None
    modalities: Annotated[Any, only(["text"])] = None
    response_format: Annotated[Any, only({"type": "text"})] = None
    store: Annotated[Any, only(False)] = None
    verbosity: Annotated[Any, only("medium")] = None
    web_search_options: Annotated[Any, only()] = None

    def _token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class Reasoning(Fields):
    effort: str | None = None
    # A reply holds the reasoning itself.
    summary: Any = None
    generate_summary: Any = None


class TextOptions(Fields):
    format: Annotated[Any, only({"type": "text"})] = None
    verbosity: Annotated[Any, only("medium")] = None


class _Thought(BaseModel):
    text: str


_THOUGHTS = TypeAdapter(list[_Thought])
_ITEM_FIELDS = {
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


def _check_item(item: dict[str, Any]) -> dict[str, Any]:
    """What transformers reads before an item is a message, which the template then checks."""
    kind = str(item.get("type"))
    if missing := [name for name in _ITEM_FIELDS.get(kind, ()) if name not in item]:
        raise ValueError(f"an item of type {kind!r} needs a field {missing[0]!r}")
    if kind == "reasoning":
        _THOUGHTS.validate_python(item.get("content") or [])
    return item


class ResponsesRequest(ConversationRequest):
    """/v1/responses."""

    prompt_field = "input"

    input: Annotated[
        list[Annotated[dict[str, Any], AfterValidator(_check_item)]], Field(min_length=1)
    ]
    instructions: str = ""
    max_output_tokens: Count | None = None
    reasoning: Reasoning = Reasoning()
    # These concern built-in tools, stored responses or an overlong prompt, which are all refused.
    include: list[str] = []
    max_tool_calls: Any = None
    storage_routing: Any = None
    store: Any = None
    truncation: Any = None

    access_programs: Annotated[Any, only({})] = None
    background: Annotated[Any, only(False)] = None
    background_options: Annotated[Any, only({})] = None
    context_management: Annotated[Any, only([])] = None
    conversation: Annotated[Any, only()] = None
    image: Annotated[Any, only({})] = None
    previous_response_id: Annotated[Any, only()] = None
    prompt: Annotated[Any, only()] = None
    stream_options: StreamOptions = StreamOptions()
    text: TextOptions = TextOptions()

    @field_validator("include")
    @classmethod
    def _without_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("log probabilities are not supported")
        return include

    @field_validator("input", mode="before")
    @classmethod
    def _as_messages(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def _token_limit(self) -> int | None:
        return self.max_output_tokens
