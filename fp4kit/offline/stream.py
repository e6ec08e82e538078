"""The calibration tokens on their way through the decoder: one copy unquantized, one quantized."""

import contextlib
import functools
import inspect
import itertools
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .source import DenseModel
from .trace import Call, Values, trace

_BATCH_TOKENS = 4096
Arguments = tuple[Any, ...]


class _Enough(Exception):
    """Ends a forward pass early."""


@dataclass(frozen=True)
class State:
    """What one layer hands on to the next."""

    hidden: Tensor
    values: Values = field(default_factory=dict)  # such as keys that later layers share


@dataclass
class CalibrationBatch:
    original: State
    actual: State
    calls: list[Call | None]  # for each layer to come. None: text alone does not reach it

    def run(self, layer: nn.Module, state: State) -> State:
        """A layer runs many times, so `state` stays as it was."""
        call = self.calls[0]
        return State(*call.run(layer, state.hidden, state.values)) if call else state

    def tap(self, layer: nn.Module, state: State, names: list[str]) -> list[Arguments]:
        """The arguments of these modules in the layer, which runs no further than it must."""
        seen: dict[str, Arguments] = {}

        def record(name: str, _: nn.Module, arguments: Arguments, options: dict[str, Any]) -> None:
            seen.setdefault(name, (*arguments, *options.values()))
            if len(seen) == len(set(names)):
                raise _Enough

        with contextlib.ExitStack() as hooks, contextlib.suppress(_Enough):
            for name in names:
                module, hook = layer.get_submodule(name), functools.partial(record, name)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            self.run(layer, state)
        if unseen := set(names) - seen.keys():
            raise ValueError(f"{unseen.pop()} runs for some calibration windows alone: skip it")
        return [seen[name] for name in names]

    def advance(self, original: nn.Module, quantized: nn.Module) -> None:
        self.original = self.run(original, self.original)
        self.actual = self.run(quantized, self.actual)
        del self.calls[0]


def find_decoder_layers(model: Any) -> str:
    """The name of the list of decoder layers."""
    decoder = model.get_decoder()  # in ModernBERT, that is what the head is called
    modules = (model if isinstance(decoder, nn.Linear) else decoder).modules()
    lists = [each for each in modules if isinstance(each, nn.ModuleList)]
    if model.config.is_encoder_decoder or not lists:
        raise _refusal(model, "it is not a decoder alone, with one list of layers")
    largest = max(lists, key=lambda each: sum(map(torch.numel, each.parameters())))
    name = next(name for name, module in model.named_modules() if module is largest)
    _reader_of_tokens(model, name)
    return name


def start_batches(
    dense: DenseModel, layers: str, windows: Tensor, device: torch.device
) -> list[CalibrationBatch]:
    """The windows as the first layer gets them, with what the model would pass to each layer."""
    owner = _reader_of_tokens(dense.skeleton, layers)
    decoder = dense.module(owner, device, without=layers)
    stack, shared = decoder.get_submodule(layers.removeprefix(f"{owner}.")), dict[int, Tensor]()
    batches: list[CalibrationBatch] = []
    for ids in windows.to(device).split(max(1, _BATCH_TOKENS // windows.shape[1])):
        if (traced := trace(decoder, stack, ids)) is None:
            raise _refusal(dense.skeleton, "its layers do not run in their order, once each")
        if traced.loops and not batches:
            warnings.warn(
                "fp4kit: this model runs some layers several times, and only their first pass is "
                "calibrated on",
                stacklevel=1,
            )
        start = State(traced.hidden)
        batches.append(CalibrationBatch(start, start, _sharing(traced.calls, shared)))
    return batches


def _reader_of_tokens(model: nn.Module, name: str) -> str:
    """The innermost module around this one that takes token ids. In BERT that is not its parent."""
    while name:
        name = name.rpartition(".")[0]
        if "input_ids" in inspect.signature(model.get_submodule(name).forward).parameters:
            return name
    raise _refusal(model, "it does not read tokens")


def _sharing(calls: list[Any], shared: dict[int, Tensor]) -> list[Any]:
    """The calls, with masks and positions that equal the first batch's held only once."""
    places = itertools.count()

    @functools.cache
    def share(tensor: Tensor) -> Tensor:
        first = shared.setdefault(next(places), tensor)
        is_alike = (first.dtype, first.device) == (tensor.dtype, tensor.device)
        return first if is_alike and first.equal(tensor) else tensor

    return tree_map_only(Tensor, share, calls)


def _refusal(model: Any, reason: str) -> ValueError:
    return ValueError(
        f"fp4kit cannot calibrate a {model.config.model_type} model, because {reason}. "
        "Quantize it without calibration."
    )


Batch = CalibrationBatch  # its name in 0.2.0
