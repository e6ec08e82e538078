"""A model's list of ops."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from .batch import Batch
from .cache import Cache, Group, Place
from .ops import AddExperts, Attend, Embed, Flow, Head, Op, Project, Recur

Watcher = Callable[[Op, Flow], None]  # called after each op


class Step:
    """It leaves the logits after each sequence's last new token in a Flow's `x`.

    Attributes:
        attentions: the ops that keep keys and values of their own.
        recurrences: those that keep recurrent state.
    """

    def __init__(self, embed: Embed, layers: Sequence[Sequence[Op]], head: Head) -> None:
        self.layers, self.ops = layers, [embed, *(op for layer in layers for op in layer), head]
        self.takes_embeddings = embed.layer_inputs is None
        self.dtype: torch.dtype = head.norm.weight.dtype
        self.device: torch.device = head.norm.weight.device
        self.head, self.width = head, len(head.norm.weight)
        self.attentions = [op for op in self.ops if isinstance(op, Attend) and not op.source]
        self._most_heads = max(op.heads.query_heads for op in self.attentions)

        counts = Counter[Group]()
        for op in self.attentions:
            kind = Group(op.heads.kv_heads, op.heads.size, op.window, 0, op.heads.planes)
            counts[kind] += 1
            op.place = Place(list(counts).index(kind), counts[kind] - 1)
        self.groups = tuple(kind._replace(layers=layers) for kind, layers in counts.items())

        self.recurrences, self._state_size = [op for op in self.ops if isinstance(op, Recur)], 0
        for mixer in self.recurrences:
            mixer.offset = self._state_size
            self._state_size += mixer.rule.state_size

        for before, after in pairwise(self.ops):
            if isinstance(before, AddExperts) and isinstance(after, Project):
                after.follow_experts()

        # The kernel that adds to the stream also applies the norm of whichever op reads it next.
        self._next_norms = [head.norm]
        for later in self.ops[:0:-1]:
            self._next_norms.insert(0, later.norm or self._next_norms[0])

    def new_cache(self, sequences: int) -> Cache:
        return Cache(self.groups, sequences, self.dtype, self.device, self._state_size)

    def reference(self, batch: Batch, cache: Cache, watch: Watcher | None = None) -> Flow:
        flow = Flow(batch, self._most_heads)
        flow.cache = cache
        for op in self.ops:
            op.reference(flow)
            if watch:
                watch(op, flow)
        return flow

    def launch(self, batch: Batch, watch: Watcher | None = None) -> Flow:
        flow = Flow(batch, self._most_heads)
        if batch.is_step:
            flow.arrivals  # noqa: B018 - cleared here, where it keeps no launches from overlapping
        for op, flow.next_norm in zip(self.ops, self._next_norms, strict=True):
            op.launch(flow)
            if watch:
                watch(op, flow)
        return flow
