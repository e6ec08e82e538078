"""The forwards of one call, each by the fastest way that works."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

from torch import Tensor

from ...runtime import CaptureError
from ...runtime.batch import Results
from .engine import Engine
from .forward.steps import ForwardSteps
from .fused.layers import kept_windows
from .fused.steps import FusedSteps, has_gaps, mask_of
from .request import Request, as_text, cache_name, unknown_input

# Attention hides a draft from the other rows by a weight of 0, and 0 * NaN is NaN. So one draft can
# spoil the whole check, and only a plain step can tell whether the text itself gives NaN.
NAN_IN_A_DRAFT = "the scores of a draft's check hold NaN or inf"


class Steps:
    """Called with the sequences so far, it gives their next logits, valid until the next call.

    Args:
        longest: the most tokens that a sequence may come to.
        returns_cache: whether the request's cache must be right at the end.

    Attributes:
        results: what a fused decode step gives.
    """

    def __init__(self, engine: Engine, request: Request, longest: int, returns_cache: bool) -> None:
        self._engine, self._request = engine, request
        self._longest, self.returns_cache = longest, returns_cache
        self.results = Results.LAST
        self._way: FusedSteps | ForwardSteps | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        way, self._way = self._way, None  # so that no traceback keeps its memory
        if way and self.returns_cache:
            way.hand_over()

    @property
    def has_started(self) -> bool:
        """Whether the steps have found their way."""
        return self._way is not None

    @property
    def fused(self) -> FusedSteps | None:
        return self._way if isinstance(self._way, FusedSteps) else None

    @property
    def can_run_ahead(self) -> bool:
        """Whether a step may start before it is known to be needed."""
        return self._way is not None and self._way.can_run_ahead

    def take_back(self) -> None:
        assert self._way
        self._way.take_back()

    def prefill(self, input_ids: Tensor, config: Any) -> Tensor:
        request, logits = self._request, None
        if self._engine.fused:
            inputs = request.prompt_inputs(input_ids, config)
            logits, cause = self._start_fused(inputs, input_ids)
            way, self._way = self._way, None  # a stale step must not reach the cache
            self._engine.confirm(request.model)
            self._way = way
            if cause:
                self._engine.tell(f"a prompt is not fused, and so is slower, because {cause}")
        self._logits = request.prefill(input_ids, config) if logits is None else logits
        return self._logits

    def __call__(self, sequences: Tensor) -> Tensor:
        return self._step(sequences)

    @contextlib.contextmanager
    def catching_up(self, sequences: Tensor, count: int) -> Iterator[None]:
        """Around the fused steps' `resume` or `accept` of the last `count` tokens.

        If that needs a graph which cannot be captured, the next way runs those tokens in turn.
        """
        try:
            yield
        except CaptureError as error:
            self._step_down(error)
            sequences = sequences.to(self._logits.device)
            for end in range(sequences.shape[1] - count, sequences.shape[1]):
                self._step(sequences[:, : end + 1])

    def _step(self, sequences: Tensor) -> Tensor:
        engine, request = self._engine, self._request
        if isinstance(self._way, FusedSteps) and self._way.is_at_restart:
            self._leave_fused()
        if isinstance(self._way, FusedSteps):
            try:
                return self._way(sequences, self.results)
            except CaptureError as error:
                self._step_down(error)
        if engine.fused and not self._way:
            logits, cause = self._start_fused(request.next_inputs(sequences), sequences)
            if logits is not None:
                return logits
            if cause:
                engine.tell_of_unfused(cause)
        if not isinstance(self._way, ForwardSteps):
            self._way = ForwardSteps(
                engine, request, self._logits, self._longest, self.returns_cache
            )
        return self._way(sequences)

    def _start_fused(
        self, inputs: dict[str, Any], sequences: Tensor
    ) -> tuple[Tensor | None, str | None]:
        """The logits for a forward's `inputs`, or else what in this call is in the way."""
        engine, request = self._engine, self._request
        assert engine.fused
        # A forward without the cache means that the model wants it computed anew.
        if cache_name(inputs) is None and request.past:
            inputs = request.start_over(sequences) or inputs
        inputs, past = as_text(inputs), request.past
        if name := unknown_input(inputs, past):
            return None, f"the call has a `{name}` that only transformers can follow"
        if "inputs_embeds" in inputs and not engine.fused.step.takes_embeddings:
            return None, "the call has `inputs_embeds`, and each layer embeds the ids anew"
        if past and cache_name(inputs) is None:
            return None, "the model computes its cache anew, and the call lacks the old tokens"
        if (kept := kept_windows(request.cache.layers, engine.fused.step)) is None:
            return None, "the cache's layers are not those of this model"
        if (mask := mask_of(inputs, past))[:, -1].min() == 0:
            return None, "it ends in padding"
        if engine.fused.step.recurrences and has_gaps(mask, past):
            return None, "it has padding between tokens, over which a recurrent state decays"
        self._way = FusedSteps(engine, request, kept, self._longest - sequences.shape[1])
        try:
            return self._way.start(inputs, mask, self.results), None
        except CaptureError as error:
            self._step_down(error)
            return None, None

    def _leave_fused(self) -> None:
        assert isinstance(self._way, FusedSteps)
        self._way.leave()
        self._way = None

    def _step_down(self, error: CaptureError) -> None:
        self._leave_fused()
        self._engine.fused = None
        self._engine.tell_of_unfused(f"the fused step cannot be captured ({error})")
