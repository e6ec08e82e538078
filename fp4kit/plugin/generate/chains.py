"""transformers' own drafts, from an assistant or an MTP head, checked by the fused step.

The decode loop picks each token as usual. While that is the draft's, the logits after it are
already known.
"""

from typing import Any

from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from ...runtime import CaptureError
from ...runtime.batch import MOST_CHECKED, Results
from .engine import Engine
from .request import Request, advanced, candidate_generator
from .steps import NAN_IN_A_DRAFT, Steps


class ChainSteps(Steps):
    """`drafting` holds the arguments of `candidate_generator`, but for the text so far."""

    def __init__(
        self,
        engine: Engine,
        request: Request,
        longest: int,
        returns_cache: bool,
        drafting: dict[str, Any],
    ) -> None:
        super().__init__(engine, request, longest, returns_cache)
        self._drafting, self._arguments = drafting, request.arguments
        self._generator: Any = None
        self._is_on, self._hidden = True, Tensor()
        self._chain: Tensor | None = None  # the text with the draft that was last checked
        self._draft: list[int] = []
        self._matches = 0

    def __exit__(self, *error: object) -> None:
        try:
            if self.returns_cache:
                self._settle()
        finally:
            super().__exit__(*error)

    @property
    def can_run_ahead(self) -> bool:
        return not self._is_on and super().can_run_ahead

    def prefill(self, input_ids: Tensor, config: Any) -> Tensor:
        self._known = input_ids.shape[1]
        if not getattr(config, "use_mtp", False):
            return super().prefill(input_ids, config)
        # The head needs the hidden states of the whole prompt, which no fused prompt keeps.
        self._engine.confirm(self._request.model)
        self._logits, self._hidden = self._request.prefill_with_hidden_states(input_ids, config)
        self.results = Results.CHAIN
        return self._logits

    def __call__(self, sequences: Tensor) -> Tensor:
        if self._draft[self._matches : self._matches + 1] == [int(sequences[0, -1])]:
            self._matches += 1
            return self._scores[self._matches, None]
        if self._chain is not None:
            self._generator.update_candidate_strategy(sequences, self._scores[None], self._matches)
        self._settle()
        way = self.fused
        cause = way.chain_obstacle() if way else None
        if cause or (self.has_started and not way):
            self._turn_off(cause)
        chain = self._propose(sequences) if self._is_on else sequences
        if way and self._is_on and (room := way.clip(MOST_CHECKED)):
            self._chain = chain[:, : sequences.shape[1] - 1 + room].to(sequences.device)
            self._draft = self._chain[0, sequences.shape[1] :].tolist()
            try:
                results = way.check(self._chain, 1 + len(self._draft))
                cause = NAN_IN_A_DRAFT if results.isnan().any() else None
            except CaptureError as error:
                cause = f"a draft's check cannot be captured ({error})"
            if not cause:
                return self._keep(results)
            self._chain, self._draft = None, []
            self._turn_off(cause)
        self._matches = 0
        return self._keep(super().__call__(sequences))

    def _propose(self, sequences: Tensor) -> Tensor:
        model, added = self._request.model, sequences.shape[1] - self._known
        self._arguments = advanced(model, {}, self._arguments, added)
        self._known = sequences.shape[1]
        self._generator = self._generator or candidate_generator(
            model, input_ids=sequences, model_kwargs=self._arguments, **self._drafting
        )
        if not self._generator.requires_model_outputs:
            return self._generator.get_candidates(sequences)[0]
        return self._generator.get_candidates(
            sequences,
            model_kwargs=self._arguments,
            model_outputs=CausalLMOutputWithPast(hidden_states=(self._hidden,)),
            is_first_iteration=False,
            n_last_matches=added - 1,
        )[0]

    def _keep(self, results: Tensor) -> Tensor:
        """The first token's logits. Hidden states may follow each token's."""
        vocabulary = self._logits.shape[1]
        self._scores, hidden = results.clone().tensor_split([vocabulary], 1)
        self._hidden, self._matches = hidden[None].to(self._request.model.dtype), 0
        return self._scores[:1]

    def _settle(self) -> None:
        chain, rejected, way = self._chain, len(self._draft) - self._matches, self.fused
        self._chain, self._draft = None, []
        if chain is not None and way:
            kept, count = chain[:, : chain.shape[1] - rejected], 1 + self._matches
            with self.catching_up(kept, count):
                way.accept(kept, count, rejected)

    def _turn_off(self, cause: str | None) -> None:
        self._is_on = False
        self._engine.tell_of_no_drafts(cause or "its steps are not fused")
