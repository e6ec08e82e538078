"""Layers of a DynamicCache whose keys and values lie in the runtime's pages.

One turns back into a plain layer as soon as its keys or values are touched, since they may then be
changed in place. Until then, the next `generate` goes on in the same pages.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ....runtime import Cache, Step
from ....runtime.cache import Place
from ....runtime.ops import Attend
from . import states
from .lazy import LazyLayer, layers_of, on_demand


class Pages(NamedTuple):
    """A cache, and which slots of the padded sequences its tokens stand in."""

    cache: Cache
    mask: np.ndarray  # bool [sequences, slots]

    def locate(self, group: int, first: int, end: int) -> tuple[np.ndarray, ...]:
        """The tokens in these slots: sequences, slots from `first`, pages, and indices."""
        sequences, slots = np.nonzero(self.mask[:, first:end])
        indices = self.mask.cumsum(1)[sequences, first + slots] - 1
        return sequences, slots, self.cache.addresses(group, sequences, indices), indices


class _Aside(NamedTuple):
    """What a plain layer held in slots that the mask hid. A later mask may show them again."""

    sequences: np.ndarray
    slots: np.ndarray
    entries: Tensor

    def within(self, first: int, end: int) -> "_Aside":
        (kept,) = np.nonzero((self.slots >= first) & (self.slots < end))
        return _Aside(self.sequences[kept], self.slots[kept], self.entries[kept])


class _HeldPages(NamedTuple):
    pages: Pages
    place: Place
    length: int
    aside: _Aside | None
    latent_size: int  # transformers keeps a latent as the keys, and its rotary key as the values


class _Paged(DynamicLayer, LazyLayer):
    held: _HeldPages
    keys, values = on_demand("keys"), on_demand("values")

    def get_seq_length(self) -> int:
        return self.held.length

    def _plain_state(self) -> dict[str, Any]:
        """Padding that was never computed reads as zeros."""
        state, (pages, place, end, aside, latent_size) = dict(vars(self)), self.held
        first = oldest_slot(state.get("sliding_window"), end)
        sequences, slots, *where = pages.locate(place.group, first, end)
        entries = pages.cache.read(place, *where)
        if aside:
            aside = aside.within(first, end)
            sequences, slots = (
                np.append(sequences, aside.sequences),
                np.append(slots, aside.slots - first),
            )
            entries = torch.cat([entries, aside.entries])
        parts = entries.flatten(2).tensor_split([latent_size or entries.shape[3]], 2)
        for name, part in zip(("keys", "values"), parts, strict=True):
            state[name] = part.new_zeros(len(pages.mask), part.shape[1], end - first, part.shape[2])
            state[name][sequences, :, slots] = part
        del state["held"]
        return state


class PagedLayer(_Paged):
    plain = DynamicLayer

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:  # what that means depends on transformers' version
            return self.make_plain().crop(tokens_to_remove)
        length, aside = max(0, self.held.length + tokens_to_remove), self.held.aside
        self.held = self.held._replace(length=length, aside=aside and aside.within(0, length))


class PagedSlidingWindowLayer(_Paged, DynamicSlidingWindowLayer):
    plain = DynamicSlidingWindowLayer


_PAGED: dict[type, type] = {
    kind: paged for paged in (PagedLayer, PagedSlidingWindowLayer) for kind in (paged, paged.plain)
}


def oldest_slot(window: int | None, length: int) -> int:
    """The first that a layer of this length still holds."""
    return max(0, length - window + 1) if window else 0


def kept_windows(layers: Sequence[Any], step: Step) -> list[int | None] | None:
    """How much the layers keep for each of the step's groups, or None if they do not suit it."""
    if len(layers) > len(step.layers) or not states.suits(layers, step):
        return None
    if not layers:
        return [None] * len(step.groups)
    layers = layers_of(step.attentions, layers, step)
    if len(layers) != len(step.attentions) or any(type(each) not in _PAGED for each in layers):
        return None
    pairs = zip(step.attentions, layers, strict=True)
    kinds = {(op.place.group, getattr(layer, "sliding_window", None)) for op, layer in pairs}
    return list(map(dict(kinds).get, range(len(kinds)))) if len(kinds) == len(step.groups) else None


def shows_padding(layers: Sequence[Any], mask: np.ndarray) -> bool:
    """Whether the mask shows a slot for which paged layers hold nothing."""
    first = next((each for each in layers if isinstance(each, DynamicLayer)), None)
    if not isinstance(first, _Paged) or len(first.held.pages.mask) != len(mask):
        return False
    pages, _, length, aside, _ = first.held
    lacking = mask & ~pages.mask[:, :length]
    if aside:
        lacking[aside.sequences, aside.slots] = False
    return bool(lacking.any())


def take_up(layers: list[Any], step: Step, mask: np.ndarray) -> Cache:
    """A cache of what the layers hold in the slots that `mask` shows. They lose nothing."""
    if not mask.size:
        return step.new_cache(len(mask))
    paged = layers_of(step.attentions, layers, step)
    if not _are_in_pages(paged, step, mask):
        _copy_into_pages(paged, step, mask, kept_windows(layers, step) or ())
    cache = paged[0].held.pages.cache.fork()
    cache.lengths = mask.sum(1)
    cache.state = states.take_up(layers, step, (len(mask), cache.state_size))
    return cache


def hand_over(layers: list[Any], step: Step, pages: Pages) -> None:
    """Leaves the layers as if they had taken these slots themselves."""
    layers += (DynamicLayer() for _ in step.attentions[len(layers) :])
    _put_in_pages(layers_of(step.attentions, layers, step), step, pages)
    if (state := pages.cache.pop_state()) is not None:
        states.hand_over(layers, step, state, pages.mask.shape[1])


def _put_in_pages(layers: list[Any], step: Step, pages: Pages) -> None:
    for op, layer in zip(step.attentions, layers, strict=True):
        state, aside = vars(layer), layer.held.aside if isinstance(layer, _Paged) else None
        state |= {"keys": None, "values": None, "dtype": step.dtype, "device": step.device}
        state |= {
            "is_initialized": True,
            "held": _HeldPages(pages, op.place, pages.mask.shape[1], aside, op.heads.latent_size),
        }
        if layer.is_sliding:
            layer.cumulative_length = pages.mask.shape[1]
        layer.__class__ = _PAGED[type(layer)]


def _copy_into_pages(
    layers: list[Any], step: Step, mask: np.ndarray, windows: Sequence[int | None]
) -> None:
    pages, end = Pages(step.new_cache(len(mask)), mask), mask.shape[1]
    firsts = [oldest_slot(each, end) for each in windows]
    for group, first in enumerate(firsts):
        pages.cache.evict(group, mask[:, :first].sum(1))
    pages.cache.reserve(mask.sum(1))
    located = [pages.locate(group, first, end) for group, first in enumerate(firsts)]

    def entries(op: Attend, layer: Any, *where: np.ndarray) -> Tensor:
        parts = [part[where[0], :, where[1]] for part in (layer.keys, layer.values)]
        return torch.cat(parts, 2).unflatten(2, (-1, op.heads.size)).to(step.device, step.dtype)

    asides = []
    for op, layer in zip(step.attentions, layers, strict=True):
        first = firsts[op.place.group]
        shape = (len(mask), op.heads.kv_heads, end - first, op.heads.value_size)
        if layer.keys.shape != shape:
            raise ValueError(
                f"the cache holds keys of shape {list(layer.keys.shape)}, but this model and batch "
                f"need {list(shape)}"
            )
        sequences, slots, addresses, indices = located[op.place.group]
        pages.cache.write(op.place, addresses, indices, entries(op, layer, sequences, slots))
        sequences, slots = np.nonzero(~mask[:, first:])
        asides.append(_Aside(sequences, first + slots, entries(op, layer, sequences, slots)))
    _put_in_pages(layers, step, pages)  # which frees the plain tensors
    for layer, aside in zip(layers, asides, strict=True):
        layer.held = layer.held._replace(aside=aside)


def _are_in_pages(layers: Sequence[Any], step: Step, mask: np.ndarray) -> bool:
    if not layers or not all(isinstance(layer, _Paged) for layer in layers):
        return False
    pages, length = layers[0].held.pages, mask.shape[1]
    cache, pairs = pages.cache, zip(step.attentions, layers, strict=True)
    return (
        all(each.held.pages is pages and each.held[1:3] == (op.place, length) for op, each in pairs)
        and (cache.groups, cache.dtype, cache.device) == (step.groups, step.dtype, step.device)
        and np.array_equal(pages.mask[:, :length], mask)
    )
