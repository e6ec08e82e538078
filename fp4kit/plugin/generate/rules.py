"""What a call's logits processors mean for a tree of drafts, and for the shortlist head."""

import math
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from ...runtime.drafts import Choosing, Rule, rules
from ...runtime.sampling import Filters

MOST_SHORTLISTED = 64  # the largest top-k
# From the last to apply to the first, with the field of Filters that each sets.
_FILTERS = {
    "min_p": hf.MinPLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
}
_LENGTHS = (hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor)


def split_filters(processors: Any, draws: bool) -> tuple[list[Any], Filters | None]:
    """Takes the filters that a draw applies by itself off the end."""
    rest, found = list(processors), {}
    if rest and type(rest[-1]) is hf.LogitNormalization:  # it changes no choice
        rest.pop()
    for name, kind in _FILTERS.items() if draws else ():
        last = rest[-1] if rest else None
        if type(last) is kind and vars(last)["filter_value"] == -math.inf:
            if getattr(last, "min_tokens_to_keep", 1) != 1:
                break
            found[name] = getattr(rest.pop(), name)
    return rest, Filters(**found) if draws else None


def tree_obstacle(processors: Any, draws: bool) -> str | None:
    rest, _ = split_filters(processors, draws)
    unknown = (_name(each) for each in rest if _rules(each, 1) is None)
    return next((f"the processor {name} cannot be applied to a tree" for name in unknown), None)


def choosing(processors: Any, draws: bool, vocabulary: int, is_shortlisted: bool) -> Choosing:
    rest, filters = split_filters(processors, draws)
    found = [rule for each in rest for rule in _rules(each, vocabulary) or ()]
    return Choosing(found, filters, is_shortlisted)


def shortlist_obstacle(processors: Any, draws: bool) -> str | None:
    """Why the chosen token could lie off the shortlist, if it could."""
    rest, filters = split_filters(processors, draws)
    if filters and filters.top_k > MOST_SHORTLISTED:
        return f"the call samples with no top-k of {MOST_SHORTLISTED} or less"
    for each in rest:
        lowers = type(each) is hf.RepetitionPenaltyLogitsProcessor and each.penalty >= 1
        if not lowers and type(each) not in (hf.TemperatureLogitsWarper, *_LENGTHS):
            return f"the call has the processor {_name(each)}"
    return None


def _rules(processor: Any, vocabulary: int) -> list[Rule] | None:
    """Only for those very classes, as a subclass may do anything."""
    kind = type(processor)
    if kind is hf.TemperatureLogitsWarper:
        return [rules.temperature(processor.temperature)]
    if kind is hf.RepetitionPenaltyLogitsProcessor:
        starts = getattr(processor, "prompt_ignore_length", None)
        starts = starts.tolist() if isinstance(starts, Tensor) else [starts or 0]
        return [rules.repetition_penalty(processor.penalty, starts)]
    if kind in _LENGTHS:
        is_new = kind is hf.MinNewTokensLengthLogitsProcessor
        least = processor.prompt_length_to_skip + processor.min_new_tokens if is_new else None
        length = processor.min_length if least is None else least
        return [rules.ban_until(length, _marked(processor.eos_token_id, vocabulary))]
    if kind is hf.SuppressTokensLogitsProcessor:
        is_banned = _marked(processor.suppress_tokens, vocabulary)
        return [rules.bias(torch.where(is_banned, -math.inf, 0.0).float())]
    if hasattr(kind, "fp4kit_rules"):  # the commands' own
        return processor.fp4kit_rules(vocabulary)
    return None


def _marked(tokens: Tensor, vocabulary: int) -> Tensor:
    return torch.isin(torch.arange(vocabulary, device="cpu"), tokens.cpu())


def _name(processor: Any) -> str:
    return getattr(processor, "__name__", type(processor).__name__)
