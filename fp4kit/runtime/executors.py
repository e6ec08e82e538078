"""The two ways to run a step: its references on any device, or its kernels in CUDA graphs."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from ..kernels.cuda.heuristics import bucket
from ..kernels.step import WIDTH_MULTIPLE, folds, has_kernels
from .batch import TOKEN_SIZES, Batch, Feed, GraphSize, Results
from .capture import Recorder
from .ops import Flow
from .step import Step, Watcher
from .transfers import sendable

_LEAST_NUMBERS = 2**15


class Executor(ABC):
    def __init__(self, step: Step) -> None:
        self.step = step

    def release(self) -> None:  # noqa: B027
        """Frees what it keeps from call to call."""

    @contextlib.contextmanager
    def compiling(self, *counts: int) -> Iterator[None]:
        """Meanwhile, readies the kernels for steps of so many tokens."""
        yield

    def is_ready(self, feed: Feed) -> bool:
        """Whether it would only replay a graph, and so call none of the model's modules."""
        return False

    def __call__(self, feed: Feed, ahead: int = 0, watch: Watcher | None = None) -> Tensor:
        """Adds the tokens to the cache, and gives float32 logits that last until the next call.

        A sequence that brings no token gets logits that mean nothing. One that needs new pages
        gets them for `ahead` more tokens too. After an error, only a fork of the cache from before
        is sure to be whole.
        """
        cache, logits = feed.cache, None
        for chunk in feed.chunks():
            for group in cache.evicting:
                firsts = (chunk.counts.cumsum() - chunk.counts) % len(chunk.positions)
                cache.evict(group, np.where(chunk.counts, chunk.starts[group, firsts], 0))
            cache.reserve(cache.lengths + chunk.counts, ahead)
            size = GraphSize.of(chunk)
            found = self._run(chunk, size, torch.from_numpy(size.encode(chunk)), watch)
            found = found[: len(feed.positions if size.results is Results.CHAIN else feed.counts)]
            cache.advance(chunk.counts)
            if chunk is feed:
                return found
            # Chunks take the sequences in order, so those before this one's first are done.
            logits = torch.empty_like(found) if logits is None else logits
            first = int(np.flatnonzero(chunk.counts)[0])
            logits[first:] = found[first:]
        assert logits is not None
        return logits

    @abstractmethod
    def _run(self, feed: Feed, size: GraphSize, numbers: Tensor, watch: Watcher | None) -> Tensor:
        """For one chunk."""

    def _results(self, flow: Flow, size: GraphSize) -> Tensor:
        if size.results is Results.CHAIN:
            return torch.cat([flow.x.float(), self.step.head.inputs(flow).float()], 1)
        return flow.x


class References(Executor):
    def _run(self, feed: Feed, size: GraphSize, numbers: Tensor, watch: Watcher | None) -> Tensor:
        tokens = feed.tokens.new_zeros(size.tokens, *feed.tokens.shape[1:])
        tokens[: len(feed.tokens)] = feed.tokens
        batch = Batch.of(size, tokens, numbers.to(self.step.device))
        return self._results(self.step.reference(batch, feed.cache, watch), size).float()


class Graphs(Executor):
    """A graph for each size, captured at its first use. A watched run takes none.

    The graphs share their inputs, results and temporary memory, so they run one at a time.
    """

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self.release()

    @staticmethod
    def obstacle(step: Step) -> str | None:
        """Why the kernels cannot run this step, if they cannot."""
        if not has_kernels(step.device):
            return "this GPU does not run fp4kit's CUDA kernels"
        if step.dtype not in (torch.bfloat16, torch.float16):
            return f"the model is in {step.dtype}, not in bfloat16 or float16"
        if step.width % WIDTH_MULTIPLE:
            return f"the hidden size is no multiple of {WIDTH_MULTIPLE}"
        return next(filter(None, (op.obstacle() for op in step.ops)), None)

    def release(self) -> None:
        self.replays: dict[GraphSize, Callable[[], None]] = {}
        self._tokens: dict[bool, Tensor] = {}
        self._logits: dict[GraphSize, Tensor] = {}
        self._numbers = torch.empty(0)
        self._recorder: Recorder | None = None

    @contextlib.contextmanager
    def compiling(self, *counts: int) -> Iterator[None]:
        # Layers are alike as a rule. An error here comes up again at the launch.
        sizes, ops = set(map(bucket, counts)), self.step.layers[0]
        jobs = [(op, size, True) for size in sizes for op in ops]
        # The first projection follows a norm of its own, as the head does after a prompt.
        jobs += [(ops[0], size, False) for size in sizes if folds(self.step.dtype, size)]
        jobs += [(self.step.head, size, each) for size in sizes for each in (True, False)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for op, count, is_folded in jobs:
                pool.submit(op.compile, count, is_folded)
            yield

    def is_ready(self, feed: Feed) -> bool:
        return all(GraphSize.of(chunk) in self.replays for chunk in feed.chunks())

    def _run(self, feed: Feed, size: GraphSize, numbers: Tensor, watch: Watcher | None) -> Tensor:
        if len(numbers) > len(self._numbers):
            self.release()
            self._numbers = self._buffer([max(_LEAST_NUMBERS, 2 * len(numbers))], torch.long)
        if size.is_embedded not in self._tokens:
            dtype = self.step.dtype if size.is_embedded else torch.long
            shape = [TOKEN_SIZES[-1], *feed.tokens.shape[1:]]
            self._tokens[size.is_embedded] = self._buffer(shape, dtype)
        tokens = self._tokens[size.is_embedded]
        self._numbers[: len(numbers)].copy_(sendable(numbers), non_blocking=True)
        tokens[: len(feed.tokens)] = feed.tokens
        if size in self.replays and not watch:
            self.replays[size]()
            return self._logits[size]

        with torch.inference_mode(False), torch.no_grad():
            if watch:
                return self._launch(size, watch).float()
            self._recorder = self._recorder or Recorder()
            try:  # Recording runs the step once, which gives this call's result.
                self.replays[size] = self._recorder.record(
                    lambda: self._keep(size, self._launch(size))
                )
            except BaseException:
                self.release()  # torch cannot capture into a pool whose only graph has died
                raise
        return self._logits[size]

    def _launch(self, size: GraphSize, watch: Watcher | None = None) -> Tensor:
        batch = Batch.of(size, self._tokens[size.is_embedded][: size.tokens], self._numbers)
        return self._results(self.step.launch(batch, watch), size)

    def _keep(self, size: GraphSize, logits: Tensor) -> None:
        if size not in self._logits:
            alike = [each for each in self._logits.values() if each.shape == logits.shape]
            self._logits[size] = alike[0] if alike else self._buffer([*logits.shape], torch.float32)
        self._logits[size].copy_(logits)

    def _buffer(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # it may be written outside that mode later
            return torch.zeros(shape, dtype=dtype, device=self.step.device)
