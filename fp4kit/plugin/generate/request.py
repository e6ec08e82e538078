"""One call of `generate`, as transformers keeps it: the model's arguments and their cache."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ..patch.subclass import own_class

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# What this release of transformers calls it, in generate's arguments and result.
CACHE_FIELD = "cache" if "cache" in GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
# generate hands its tokenizers on to the forward, which has no use for them.
_CONSTANT_INPUTS = ("use_cache", "tokenizer", "assistant_tokenizer", *CACHE_NAMES)
_MEDIA_LAYOUTS = (
    *("image_grid_thw", "video_grid_thw"),
    *("image_position_ids", "video_position_ids", "num_frames_per_video", "input_features_mask"),
)


def cache_name(arguments: dict[str, Any]) -> str | None:
    return next((name for name in CACHE_NAMES if arguments.get(name) is not None), None)


def has_own_loop(model: Any) -> bool:
    return own_class(model)._sample is not GenerationMixin._sample


def has_mapped_embedding(model: Any) -> bool:
    """Whether transformers rewired it to sample drafts for a model with another tokenizer."""
    return any(type(each).__name__ == "_MapInputEmbedding" for each in model.modules())


def pad_token(config: Any) -> Tensor | None:
    return config._pad_token_tensor


def advanced(model: Any, outputs: Any, arguments: dict[str, Any], tokens: int) -> dict[str, Any]:
    """A model's arguments, with the mask and the positions moved past so many new tokens."""
    return model._update_model_kwargs_for_generation(outputs, arguments, num_new_tokens=tokens)


def candidate_generator(model: Any, **arguments: Any) -> Any:
    """What writes the drafts of assisted decoding."""
    return model._get_candidate_generator(**arguments)


class Request:
    """Runs the model eagerly, as transformers' loop does. The arguments always hold a cache."""

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self.model, self._arguments = model, arguments
        self.cache_name = cache_name(arguments) or ""
        self.has_users_cache: bool = getattr(self.cache, "_is_user_defined", False)
        self._outputs: Any = {}

    @property
    def cache(self) -> Any:
        return self._arguments[self.cache_name]

    @property
    def arguments(self) -> dict[str, Any]:
        """A copy, which later steps leave as it is."""
        return dict(self._arguments)

    @property
    def past(self) -> int:
        """The slots in the cache. A recurrent layer counts them in a tensor."""
        return int(self.cache.get_seq_length())

    def prefill(self, input_ids: Tensor, config: Any) -> Tensor:
        is_first = not config.is_assistant
        return self._take(self.model._prefill(input_ids, config, self._arguments, is_first))

    def prefill_with_hidden_states(self, input_ids: Tensor, config: Any) -> tuple[Tensor, Tensor]:
        """The logits, and each token's last hidden state."""
        states: list[Tensor] = []
        decoder = self.model.get_decoder()
        with decoder.register_forward_hook(lambda _, __, output: states.append(output[0])):
            return self.prefill(input_ids, config), torch.cat(states, 1)

    def step(self, sequences: Tensor) -> Tensor:
        return self._take(self.model(**self.next_inputs(sequences), return_dict=True))

    def prompt_inputs(self, input_ids: Tensor, config: Any) -> dict[str, Any]:
        """The arguments of the prompt's forward, as `_prefill` makes them."""
        mask, embeddings = map(self._arguments.get, ("attention_mask", "inputs_embeds"))
        covered = getattr(config, "_mask_length", None) if mask is None else mask.shape[1]
        total = (input_ids if embeddings is None else embeddings).shape[1]
        # A mask that is longer than the tokens means that these are the new ones alone.
        has_past = embeddings is not None or covered == total
        count = total - self.past if has_past else None
        is_first = not config.is_assistant
        return self._inputs(input_ids, next_sequence_length=count, is_first_iteration=is_first)

    def next_inputs(self, sequences: Tensor) -> dict[str, Any]:
        """The arguments of the forward for the last token of `sequences`."""
        return self._inputs(sequences, next_sequence_length=1)

    def start_over(self, sequences: Tensor) -> dict[str, Any] | None:
        """Empties the cache and gives the arguments for all the tokens, if the call has them."""
        inputs = self._inputs(sequences)
        if unknown_input(inputs, 0):
            return None
        self.cache.layers[:] = DynamicCache(config=self.model.config).layers
        return inputs

    def _inputs(self, sequences: Tensor, **options: Any) -> dict[str, Any]:
        inputs = self.model.prepare_inputs_for_generation(sequences, **options, **self._arguments)
        return {name: value for name, value in inputs.items() if value is not None}

    def skip(self, steps: int) -> None:
        """Moves the mask and the positions past steps that ran elsewhere."""
        self._arguments = advanced(self.model, self._outputs, self._arguments, steps)

    def _take(self, outputs: Any) -> Tensor:
        self._outputs = outputs
        self.skip(1)
        logits = outputs.logits[:, -1].to(torch.float32, copy=True)
        outputs.logits = logits[:0]  # which may be a whole prompt's
        return logits


def new_tokens(inputs: dict[str, Any]) -> Tensor:
    return inputs["inputs_embeds" if "inputs_embeds" in inputs else "input_ids"]


def as_text(inputs: dict[str, Any]) -> dict[str, Any]:
    """Without what a multimodal model is given for text too, and makes no use of there."""
    inputs = {name: x for name, x in inputs.items() if name != "mm_encoder_outputs" or x}
    if (positions := inputs.get("position_ids")) is not None:
        # They describe the prompt's media. Only the positions come from them later.
        inputs = {name: x for name, x in inputs.items() if name not in _MEDIA_LAYOUTS}
        if positions.ndim == 3:  # the rope's axes, which agree on text. A fourth is for masks.
            axes = positions[-3:].cpu()
            inputs["position_ids"] = axes[0] if (axes == axes[0]).all() else positions
    marks = ("token_type_ids", "mm_token_type_ids")  # of each token's kind, with 0 for text
    new = slice(-new_tokens(inputs).shape[1], None)  # 5.17 passes the older tokens' too
    return {name: x for name, x in inputs.items() if name not in marks or x[:, new].any()}


def unknown_input(inputs: dict[str, Any], length: int) -> str | None:
    """Which of a forward's arguments a graph could not follow from step to step, if any."""
    count = new_tokens(inputs).shape[1]
    for name, value in inputs.items():
        if name == "attention_mask":
            fits = isinstance(value, Tensor) and value.shape[1:] == (length + count,)
        elif name in ("input_ids", "position_ids"):
            fits = value.shape[1:] == (count,) and count > 0 and not value.is_floating_point()
        elif name == "inputs_embeds":
            fits = value.ndim == 3 and count > 0
        elif name == "logits_to_keep":
            fits = isinstance(value, int)
        else:
            fits = name in _CONSTANT_INPUTS or (value is False and name != "is_causal")
        if not fits:
            return name
    return None
