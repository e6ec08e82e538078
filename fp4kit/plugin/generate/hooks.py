"""Where the fast loop meets the private parts of transformers' `generate`, 5.17 and later."""

import contextlib
import functools
import threading
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin

from ...runtime.capture import is_out_of_memory
from . import obstacles
from .call import generate
from .engine import Engine, ModelChangedError

_GENERATION_SETTINGS = GenerationConfig._get_default_generation_params().keys() - {"use_cache"}
# Beside the models and not on them, so that copies and pickles hold no graphs.
_engines = weakref.WeakKeyDictionary[nn.Module, Engine]()
_engines_lock = threading.Lock()


def generator_in(model: nn.Module) -> Any:
    """The model itself, or the one inside a wrapper such as peft's."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = next((each for each in modules if isinstance(each, GenerationMixin)), None)
    if found is None:
        raise TypeError(
            f"optimize_decode takes a transformers model that generates, not {type(model).__name__}"
        )
    return found


def engine_of(model: nn.Module) -> Engine:
    with _engines_lock:
        return _engines.get(model) or _engines.setdefault(model, Engine())


def forget(model: nn.Module) -> None:
    _engines.pop(model, None)


def fast_decoding(base: Any) -> dict[str, Any]:
    """The methods of a model's subclass."""

    def in_fast_loop(method: Any, is_assisted: bool) -> Any:
        @functools.wraps(method)  # generate reads the signature
        def loop(model: Any, input_ids: Tensor, **arguments: Any) -> Any:
            engine = engine_of(model)
            obstacle = obstacles.of_call(model, input_ids, arguments)
            if is_assisted:
                obstacle = obstacle or obstacles.of_assisted_call(model, input_ids, arguments)
            if engine.is_in_turn:
                obstacle = "it was called from within another call of generate"
            if not obstacle:
                call = functools.partial(generate, model, engine, is_assisted, input_ids)
                with engine.turn(model.device), _explaining_memory(engine, input_ids, arguments):
                    with contextlib.suppress(ModelChangedError):
                        if engine.assume_unchanged():
                            return call(**arguments)
                    obstacle = engine.follow(model)
                    if is_assisted and not engine.fused:
                        obstacle = obstacle or "only a fused step can check drafts"
                    if not obstacle:
                        return call(**arguments)
            engine.tell_of_plain_loop(obstacle)
            return method(model, input_ids, **arguments)

        return loop

    @functools.wraps(base._beam_search)
    def _beam_search(model: Any, *arguments: Any, **keywords: Any) -> Any:
        engine_of(model).tell_of_plain_loop("the call asks for beam search")
        return base._beam_search(model, *arguments, **keywords)

    def _apply(model: Any, *arguments: Any, **keywords: Any) -> Any:
        """Behind .to(): a model that leaves a GPU must not leave its cache there."""
        before = model.device
        try:
            return base._apply(model, *arguments, **keywords)
        finally:
            if model.device != before:
                forget(model)

    @functools.wraps(base._prepare_generation_config)
    def _prepare_generation_config(model: Any, *arguments: Any, **keywords: Any) -> Any:
        """5.17 builds a default config on every call, to find generation settings in the model's.

        That takes a quarter as long as a short prompt, so where there are none, a twin skips it.
        """
        if _GENERATION_SETTINGS.isdisjoint(vars(model.config)):
            model = _twin(model, config=_twin(model.config, has_no_defaults_at_init=True))
        return base._prepare_generation_config(model, *arguments, **keywords)

    return {
        "_sample": in_fast_loop(base._sample, is_assisted=False),
        "_assisted_decoding": in_fast_loop(base._assisted_decoding, is_assisted=True),
        "_beam_search": _beam_search,
        "_apply": _apply,
        "_prepare_generation_config": _prepare_generation_config,
    }


def _twin(original: Any, **changes: object) -> Any:
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **changes)
    return twin


@contextlib.contextmanager
def _explaining_memory(engine: Engine, input_ids: Tensor, arguments: Any) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        engine.release()
        traceback.clear_frames(error.__traceback__)  # which would keep the call's cache alive
        batch, longest = len(input_ids), arguments["generation_config"].max_length
        raise torch.OutOfMemoryError(
            f"generate ran out of GPU memory on a batch of {batch}, of up to {longest} tokens. "
            "The model is unharmed: try fewer sequences, or shorter ones."
        ) from error
