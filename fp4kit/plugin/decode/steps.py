"""The forwards of one call: replays of a graph, or eager ones where no graph can serve."""

import functools
from typing import Self

import torch
from torch import Tensor

from ...kernels.cuda.config import TOKEN_BUCKETS
from . import obstacles, slots
from .engine import Engine, Graph
from .forward import forward_step
from .request import Request, unknown_input
from .slots import Layout

_BATCHES = (1, 2, *TOKEN_BUCKETS)
_LEAST_CAPACITY = 256
_HEADROOM = 512  # slots that a call reserves ahead: its limit may be far more than it will use
# Far above rounding, even where that flips a router's choice, and far below a wrong mask or cache.
_TOLERANCE = 0.25


def capacity_for(length: int) -> int:
    """256, 384, 512, 768, 1024 and so on."""
    power = max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())
    return power * 3 // 4 if _LEAST_CAPACITY < length <= power * 3 // 4 else power


class Steps:
    """Called with the sequences so far, it gives their next logits, valid until the next call.

    Args:
        logits: the prefill's.
        room: the most tokens that the call may still add.
        returns_cache: whether the request's cache must be right at the end.
    """

    def __init__(
        self, engine: Engine, request: Request, logits: Tensor, room: int, returns_cache: bool
    ) -> None:
        self._engine, self._request, self._returns_cache = engine, request, returns_cache
        self._batch, self._vocabulary = logits.shape
        self._device, self._room = logits.device, room
        self._graph: Graph | None = None
        self._is_eager = False
        # A recurrent state cannot be wound back.
        self._can_take_back = not (returns_cache and slots.has_states(request.cache))

    @property
    def can_run_ahead(self) -> bool:
        """Whether a step may start before it is known to be needed."""
        return self._graph is not None and self._can_take_back and self._has_free_slot()

    def take_back(self) -> None:
        self._length -= 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._graph and self._returns_cache:
            self._graph.slots.store(self._request.cache, self._length, self._batch)
        self._graph = None

    def __call__(self, sequences: Tensor) -> Tensor:
        if self._is_eager:
            return self._request.step(sequences)
        if self._graph is None:
            return self._start(sequences)
        if not self._has_free_slot():
            self._grow()
        return self._replay(sequences)

    def _has_free_slot(self) -> bool:
        return self._graph is not None and self._length < self._graph.slots.layout.capacity

    def _replay(self, sequences: Tensor) -> Tensor:
        assert self._graph
        held = self._graph.slots
        held.tokens[: self._batch] = sequences[:, -1:]
        if self._engine.fused:
            self._engine.fused.follow_rope(held.positions[: self._batch])
        self._graph.replay()
        self._length += 1
        return held.logits[: self._batch]

    def _start(self, sequences: Tensor) -> Tensor:
        engine, request = self._engine, self._request
        engine.follow(request.model)
        self._inputs = inputs = request.next_inputs(sequences)
        has_length = slots.has_keys(request.cache)
        self._length = int(request.cache.get_seq_length()) if has_length else sequences.shape[1] - 1
        self._end = self._length + self._room
        if name := unknown_input(inputs, self._length):
            return self._turn_eager(f"a graph cannot follow its `{name}`", sequences)
        if not engine.fused and (cause := obstacles.of_forward(request.model, request.cache)):
            engine.refusal = cause
            return self._turn_eager(cause, sequences)

        ones = torch.ones((self._batch, self._length), dtype=torch.bool, device=self._device)
        positions = inputs.get("position_ids", sequences.new_full((1, 1), self._length))
        try:
            self._enter_graph(inputs.get("attention_mask", ones), positions)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            engine.refusal = f"its step cannot be captured ({type(error).__name__}: {first_line})"
            return self._turn_eager(engine.refusal, sequences)

        if engine.fused:
            engine.fused.read_rope()
        logits = self._replay(sequences)
        if not engine.is_checked:
            wanted = request.step(sequences)
            if not _are_close(logits, wanted):
                engine.refusal = "its step gives other logits in a graph than outside one"
                engine.tell_of_plain_loop(engine.refusal)
                self._graph, self._is_eager = None, True
                return wanted
            engine.is_checked = True
        if not self._returns_cache:
            slots.release(request.cache)
        return logits

    def _turn_eager(self, cause: str, sequences: Tensor) -> Tensor:
        self._engine.tell_of_plain_loop(cause)
        self._is_eager = True
        return self._request.step(sequences)

    def _grow(self) -> None:
        """By way of the request's cache, because the larger layout may overlap this one."""
        assert self._graph
        held, cache = self._graph.slots, self._request.cache
        held.store(cache, self._length, self._batch)
        mask, positions = held.mask[: self._batch].clone(), held.positions[: self._batch].clone()
        del held
        self._graph = None
        self._enter_graph(mask, positions)
        if not self._returns_cache:
            slots.release(cache)

    def _enter_graph(self, mask: Tensor, positions: Tensor) -> None:
        fused, request = self._engine.fused, self._request
        batch = next(size for size in _BATCHES if size >= self._batch)
        capacity = capacity_for(min(self._end, self._length + _HEADROOM))
        layout = Layout.of(request.cache, batch, capacity, self._vocabulary, rings=bool(fused))
        prepare = functools.partial(forward_step, request, self._inputs)
        graph = self._engine.graph(layout, self._device, fused.over if fused else prepare)
        graph.slots.load(request.cache, self._length, mask, positions)
        self._graph = graph


def _are_close(found: Tensor, wanted: Tensor) -> bool:
    """In the median row. Entries that a model has masked with -inf count as equal."""
    found, wanted = (each.where(~wanted.isinf(), 0) for each in (found, wanted))
    spread = (wanted - wanted.mean(1, keepdim=True)).norm(dim=1)
    return bool(((found - wanted).norm(dim=1) / spread).nan_to_num(1).median() < _TOLERANCE)
