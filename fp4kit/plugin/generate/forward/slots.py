"""All that a decode step reads and writes, at fixed addresses, and its way from and to a cache.

A slot is a place in the padded sequences. A call's prefill runs on transformers' own cache, which
is copied in here and, if the caller wants it, back out.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The layers of a cache that hold nothing but keys, values and states of a fixed size.
LAYER_KINDS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
    *("PagedLayer", "PagedSlidingWindowLayer", "RecurrentLayer"),
)
_STATES = ("conv_states", "recurrent_states")
_ALIGNMENT = 256

Key = tuple[int, str, int]  # a layer, its attribute, and an index if that holds several tensors


class Layout(NamedTuple):
    """Calls with the same layout share a graph."""

    batch: int
    capacity: int
    vocabulary: int
    tensors: tuple[tuple[Key, tuple[int, ...], torch.dtype], ...]
    windows: tuple[int | None, ...]

    @classmethod
    def of(cls, cache: Any, batch: int, capacity: int, vocabulary: int) -> "Layout":
        windows = tuple(getattr(layer, "sliding_window", None) for layer in cache.layers)
        tensors = []
        for key, tensor in _tensors(cache).items():
            shape = [batch, *tensor.shape[1:]]
            if key[1] not in _STATES:
                shape[2] = capacity
            tensors.append((key, tuple(shape), tensor.dtype))
        return cls(batch, capacity, vocabulary, tuple(tensors), windows)

    def parts(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        batch = self.batch
        fixed = [((), torch.long), ((batch, 1), torch.long), ((batch, 1), torch.long)]
        fixed += [((batch, self.capacity), torch.bool), ((batch, self.vocabulary), torch.float32)]
        return fixed + [(shape, dtype) for _, shape, dtype in self.tensors]

    @property
    def bytes(self) -> int:
        return sum(_padded_bytes(*part) for part in self.parts())


class Slots:
    """Views of an arena, which other layouts share: nothing in it outlasts a call."""

    def __init__(self, layout: Layout, arena: Tensor) -> None:
        self.layout, self._memory = layout, arena[: layout.bytes]
        views, offset = [], 0
        for shape, dtype in layout.parts():
            views.append(arena[offset:].view(dtype)[: math.prod(shape)].view(shape))
            offset += _padded_bytes(shape, dtype)
        self.length, self.tokens, self.positions, self.mask, self.logits, *cache = views
        self.cache = {key: view for (key, _, _), view in zip(layout.tensors, cache, strict=True)}

    def clear(self) -> None:
        self._memory.zero_()

    def advance(self) -> None:
        self.length.add_(1), self.positions.add_(1)

    def load(self, cache: Any, length: int, mask: Tensor, positions: Tensor | int) -> None:
        """`mask` covers `length` slots or more, and `positions` are those of the next token."""
        batch = len(mask)
        self.clear()
        self.length.fill_(length)
        self.positions[:batch] = positions
        self.mask[:, length:] = True
        self.mask[:batch, :length] = mask[:, :length]
        for key, tensor in _tensors(cache).items():
            target = self.cache[key][:batch]
            if key[1] in _STATES:
                target.copy_(tensor)
            else:
                target[:, :, length - tensor.shape[2] : length] = tensor

    def store(self, cache: Any, length: int, batch: int) -> None:
        """Leaves `cache` as if it had taken the first `length` slots itself."""
        # All copies come first, so that running out of memory leaves it as it was.
        copies = {}
        for key, source in self.cache.items():
            source, window = source[:batch], self.layout.windows[key[0]]
            if key[1] not in _STATES:
                first = max(0, length - window + 1) if window else 0
                source = source[:, :, first:length]
            copies[key] = source.clone(memory_format=torch.contiguous_format)
        for (index, name, place), tensor in copies.items():
            layer = cache.layers[index]
            if name in _STATES:
                getattr(layer, name)[place] = tensor
            else:
                setattr(layer, name, tensor)
        for layer in cache.layers:
            if hasattr(layer, "cumulative_length"):
                layer.cumulative_length = length
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(length)


def has_states(cache: Any) -> bool:
    return any(name in _STATES for _, name, _ in _tensors(cache))


def has_keys(cache: Any) -> bool:
    return any(name == "keys" for _, name, _ in _tensors(cache))


def release(cache: Any) -> None:
    """Frees the keys and values of a cache that will only be stored to again."""
    for (index, name, _), tensor in _tensors(cache).items():
        if name not in _STATES:
            setattr(cache.layers[index], name, tensor[:, :, :0].clone())


def _tensors(cache: Any) -> dict[Key, Tensor]:
    found = {}
    for index, layer in enumerate(cache.layers):
        for name in ("keys", "values", *_STATES):
            held = getattr(layer, name, None)
            for place, tensor in held.items() if isinstance(held, dict) else [(0, held)]:
                if tensor is not None and tensor.ndim > 1:
                    found[index, name, place] = tensor
    return found


def _padded_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
