"""One call of `generate` in the fast loop: how it drafts, and which head it takes."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ...runtime.batch import Results
from . import rules
from .chains import ChainSteps
from .engine import Engine
from .loop import decode
from .request import CACHE_FIELD, Request
from .steps import Steps
from .trees import Trees

HEADS = ("dense", "shortlist")
_ATTRIBUTE = "_fp4kit_decoding"
_DRAFTING = ("inputs_tensor", "assistant_model", "assistant_tokenizer")


class Options(NamedTuple):
    """Those of `optimize_decode`. They lie on the model, so that its copies have them too."""

    speculate: bool = False
    head: str = "dense"

    @classmethod
    def of(cls, model: nn.Module) -> "Options":
        return cls(*vars(model).get(_ATTRIBUTE, ()))

    def give_to(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = tuple(self)


def generate(
    model: Any,
    engine: Engine,
    is_assisted: bool,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """With the arguments and results of transformers' `_sample` or `_assisted_decoding`."""
    config, processors, options = generation_config, logits_processor, Options.of(model)
    drafting = {name: model_kwargs.pop(name, None) for name in _DRAFTING if is_assisted}
    looks_up = is_assisted and config.prompt_lookup_num_tokens is not None
    takes_trees = looks_up if is_assisted else options.speculate and not config.is_assistant
    if looks_up and _tree_obstacle(processors, config):
        takes_trees = False
    tokenizer = model_kwargs.pop("tokenizer", None) if is_assisted else None

    request = Request(model, model_kwargs)
    returns_cache = config.return_dict_in_generate or request.has_users_cache
    scope = (engine, request, stopping_criteria.max_length or config.max_length, returns_cache)
    if is_assisted and not takes_trees:
        drafting |= {"generation_config": config, "logits_processor": processors}
        steps: Steps = ChainSteps(*scope, drafting | {"target_tokenizer": tokenizer})
    else:
        steps = Steps(*scope)
    with steps:
        logits, trees = steps.prefill(input_ids, config), None
        if options.head == "shortlist" and _takes_shortlist(engine, steps, processors, config):
            steps.results = Results.SHORTLIST
        if takes_trees and engine.fused:
            cause = engine.draft_failure or engine.speculator.obstacle(len(input_ids))
            if cause := cause or _tree_obstacle(processors, config):
                engine.tell_of_no_drafts(cause)
            else:
                head = (logits.shape[1], steps.results is Results.SHORTLIST)
                choosing = rules.choosing(processors, config.do_sample, *head)
                trees = Trees(engine, steps, choosing)
        elif takes_trees:
            engine.tell_of_no_drafts("its steps are not fused")
        result = decode(
            steps, logits, input_ids, processors, stopping_criteria, config, streamer, trees
        )
    if not config.return_dict_in_generate:
        return result.sequences
    outputs: dict[str, Any] = {**result._asdict(), CACHE_FIELD: request.cache}
    return GenerateDecoderOnlyOutput(**outputs)


def _wants_scores(config: Any) -> str | None:
    wants = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    return "the call asks for scores or logits" if wants else None


def _tree_obstacle(processors: Any, config: Any) -> str | None:
    return _wants_scores(config) or rules.tree_obstacle(processors, config.do_sample)


def _takes_shortlist(engine: Engine, steps: Steps, processors: Any, config: Any) -> bool:
    cause = _wants_scores(config) or rules.shortlist_obstacle(processors, config.do_sample)
    if isinstance(steps, ChainSteps):
        cause = "the call checks transformers' drafts"
    if cause := cause or engine.ready_shortlist():
        engine.tell(f"generate takes the whole head, and not its shortlist, because {cause}")
    return not cause
