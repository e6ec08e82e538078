"""All that a graph takes for fixed: a model's modules, their settings and their tensors' places."""

import operator
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from ..families.rope import has_moving_rope
from ..patch.expanding import packed_form

_PLAIN_VALUES = (bool, int, float, str)
# A fused step reads a moving rope's frequencies anew.
_MOVING = ("inv_freq", "max_seq_len_cached")
# generate sets this in every call of a multimodal Qwen, and hands the forward the positions.
_PER_CALL = "rope_deltas"
# Most of a module's dicts are for hooks that no forward runs.
_IDLE = {*vars(nn.Module()), _PER_CALL} - {
    *("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
}


class Fingerprint:
    """Describing a model takes longer than a short prompt does.

    So with `holds`, it keeps the objects that the submodules hold, and first looks whether they are
    the very same. A fused step keeps those alive anyway. The model itself is never held.

    `numbers` are tensors whose values a graph takes for fixed too.
    """

    def __init__(self, model: Any, holds: bool, numbers: Sequence[Tensor] = ()) -> None:
        self._numbers, self._values = numbers, _values_of(numbers)
        self._described = describe(model)
        self._snapshot = _Snapshot(model) if holds else None

    @property
    def is_in_place(self) -> bool:
        """Whether the tensors that it holds lie where they did, so that a graph may read them."""
        return self._snapshot is not None and self._snapshot.is_in_place

    def matches(self, model: Any) -> bool:
        # The numbers come last, as reading them waits for the GPU.
        return self._has_same_parts(model) and _values_of(self._numbers) == self._values

    def _has_same_parts(self, model: Any) -> bool:
        if self._snapshot and self._snapshot.matches(model):
            return True
        if describe(model) != self._described:
            return False
        self._snapshot = self._snapshot and _Snapshot(model)
        return True


class _Snapshot:
    def __init__(self, model: Any) -> None:
        _, *modules = _modules(model)
        self._fp8 = [each for each in modules if packed_form(each) not in (None, each)]
        self._unheld = [each for each in modules if has_moving_rope(each)]
        self._modules = [each for each in modules if each not in self._unheld]
        self._kinds: set[Any] = set(map(type, self._modules))
        self._states = list(map(vars, self._modules))
        names = [[name for name in state if name not in _IDLE] for state in self._states]
        self._getters = [operator.itemgetter(*each) for each in names]
        self._values = list(self._attributes())
        # A dict's view follows the dict.
        self._containers = [
            each.values() if isinstance(each, dict) else each
            for each in self._values
            if isinstance(each, dict | list)
        ]
        self._filled = list(filter(None, self._containers))
        self._values += chain.from_iterable(self._filled)
        self._tensors = [each for each in self._values if type(each) in (Tensor, nn.Parameter)]
        self._places, self._outline = self._find_places(), self._outline_of(model)

    @property
    def is_in_place(self) -> bool:
        return self._find_places() == self._places

    def matches(self, model: Any) -> bool:
        if not all(map(packed_form, self._fp8)):  # one that was written to has now expanded
            return False
        values = chain(self._attributes(), chain.from_iterable(self._filled))
        try:
            is_same = all(map(operator.is_, values, self._values))
        except KeyError:  # an attribute was deleted
            return False
        return is_same and self.is_in_place and self._outline_of(model) == self._outline

    def _find_places(self) -> list[object]:
        return [(tensor.data_ptr(), tensor.dtype) for tensor in self._tensors]

    def _attributes(self) -> Iterator[Any]:
        return chain.from_iterable(map(operator.call, self._getters, self._states))

    def _outline_of(self, model: Any) -> list[object]:
        return [
            _settings(model.config),
            [list(_describe_module(each)) for each in (model, *self._unheld)],
            list(map(type, self._modules)),
            [kind.forward for kind in self._kinds],
            list(map(len, chain(self._states, self._containers))),
        ]


def describe(model: Any) -> list[object]:
    """It keeps nothing alive."""
    return [_settings(model.config), *chain.from_iterable(map(_describe_module, _modules(model)))]


def _modules(model: nn.Module) -> Iterator[nn.Module]:
    """With the packed twins of FP8 layers, which are not submodules."""
    for module in model.modules():
        twin = packed_form(module)
        yield module
        if twin is not None and twin is not module:
            yield from twin.modules()


def writes(model: nn.Module) -> list[int]:
    """How often each tensor that the modules hold has been changed in place."""
    held = (chain(vars(each).values(), each.buffers(recurse=False)) for each in model.modules())
    tensors = (each for each in chain.from_iterable(held) if type(each) is Tensor)
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _values_of(tensors: Sequence[Tensor]) -> list[float]:
    return torch.cat(list(tensors)).tolist() if tensors else []


def _settings(config: Any) -> str:
    """A config's own repr builds a second config, to leave out the defaults."""
    parts = {name: getattr(config, name) for name in config.sub_configs}
    return repr(vars(config) | {name: part and _settings(part) for name, part in parts.items()})


def _describe_module(module: nn.Module) -> Iterator[object]:
    yield from (WeakIdRef(module), type(module).forward)
    state = vars(module)
    if has_moving_rope(module):
        state = {k: v for k, v in state.items() if k != "_buffers" and not k.endswith(_MOVING)}
    for name, value in state.items():
        if name == _PER_CALL:
            continue
        if isinstance(value, dict | list | tuple):
            yield from map(_identity, value.values() if isinstance(value, dict) else value)
        else:
            yield _identity(value)


def _identity(value: Any) -> object:
    if type(value) in (Tensor, nn.Parameter):
        return value.data_ptr(), value.dtype, value.shape
    if isinstance(value, Tensor) or (callable(value) and type(value).__weakrefoffset__):
        return WeakIdRef(value)
    return value if isinstance(value, _PLAIN_VALUES) else None
