"""Watches a decoder layer run once, to learn the order in which to quantize its parts."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..plugin.layers.dense_experts import is_dense_experts
from .stream import CalibrationBatch


@dataclass
class Stage:
    """Linear layers that read one input, as q, k and v do, or a module of experts."""

    names: list[str]
    format: str
    residual: str | None = None  # the module whose input the stage's output is added to


def find_stages(
    layer: nn.Module, formats: dict[str, str], batch: CalibrationBatch, apart: bool = False
) -> list[Stage]:
    """In the order of their calls. A module that the layer never calls is in none.

    Args:
        apart: whether each linear layer is a stage of its own.
    """
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Any] = {}

    def before(name: str, _: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
        first = next(iter((*arguments, *options.values())), None)
        if isinstance(first, Tensor):
            inputs.setdefault(name, first)

    def after(name: str, _: nn.Module, arguments: Any, output: Any) -> None:
        outputs.setdefault(name, output)

    with contextlib.ExitStack() as hooks:
        for name, module in layer.named_modules():
            hook = functools.partial(before, name)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            if name in formats:
                hooks.enter_context(module.register_forward_hook(functools.partial(after, name)))
        result = batch.run(layer, batch.original).hidden

    stages: dict[object, Stage] = {}
    for name in filter(formats.__contains__, inputs):
        is_alone = apart or is_dense_experts(layer.get_submodule(name))
        key = name if is_alone else (id(inputs[name]), formats[name])
        stages.setdefault(key, Stage([], formats[name])).names.append(name)
    for stage in stages.values():
        if len(stage.names) == 1 and not is_dense_experts(layer.get_submodule(stage.names[0])):
            stage.residual = _find_residual(stage.names[0], outputs[stage.names[0]], inputs, result)
    return list(stages.values())


def _find_residual(
    name: str, output: Tensor, inputs: dict[str, Tensor], result: Tensor
) -> str | None:
    """An earlier input that, plus `output`, is a later input or the layer's result, to the bit."""
    names = [each for each in inputs if inputs[each].shape == output.shape or each == name]
    place = names.index(name)
    sums = [result, *(inputs[each] for each in names[place + 1 :])]
    for earlier in names[:place] if output.any() else ():
        total = inputs[earlier] + output
        if any(each.dtype == total.dtype and each.equal(total) for each in sums):
            return earlier
    return None
