"""The steps of one call: from transformers' padded sequences to the runtime's ragged ones.

A slot is a place in the padded sequences. The runtime never sees a slot of padding, but
transformers counts them in a sliding window, and so each token is told where its sight starts.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....runtime import Cache, Feed
from ....runtime.batch import Results
from ....runtime.cache import HEADROOM
from ....runtime.drafts import Choosing, Speculation, Speculator
from ..engine import Engine
from ..request import Request, new_tokens
from .layers import Pages, hand_over, oldest_slot, shows_padding, take_up


class FusedSteps:
    """Called with the sequences so far, it gives their next logits, valid until the next call.

    Args:
        kept: the window that the request's cache keeps, for each of the step's groups.
        room: the most tokens that the call may add.
    """

    def __init__(
        self, engine: Engine, request: Request, kept: Sequence[int | None], room: int
    ) -> None:
        assert engine.fused
        self._engine, self._executor, self._step = engine, engine.fused, engine.fused.step
        self._request, self._kept, self._room = request, kept, room
        self._steps = self._prompts = 0  # how many decode steps and prompts ran fused

    @property
    def is_at_restart(self) -> bool:
        return self._mask.shape[1] + self._steps == self._engine.restart

    @property
    def can_run_ahead(self) -> bool:
        """Not into a step that may have to run elsewhere, where it could not be taken back."""
        return self._steps > 0 and not self.is_at_restart

    def start(self, inputs: dict[str, Any], mask: np.ndarray, results: Results) -> Tensor:
        """Runs a forward's inputs: those of the prompt, as a rule."""
        tokens = new_tokens(inputs)
        (batch, count), past = tokens.shape[:2], mask.shape[1] - tokens.shape[1]
        given = inputs.get("position_ids")
        positions = np.arange(past, past + count) if given is None else given.cpu().numpy()
        positions = np.broadcast_to(positions.astype(np.int64), (batch, count))
        self._mask, self._positions = mask, positions[:, -1] + 1
        self._tokens_before = np.concatenate([np.zeros((batch, 1), np.int64), mask.cumsum(1)], 1)
        if past:  # taking it up may change the cache
            self._engine.confirm(self._request.model)
        self._take_up(mask[:, :past])
        sequences, slots = np.nonzero(mask[:, past:])
        tokens = tokens.to(self._step.device).flatten(0, 1)
        if len(slots) < len(tokens):
            tokens = tokens[torch.from_numpy(sequences * count + slots).to(tokens.device)]
        self._follow_ropes(positions, all_of_them=True)
        for copy in self._engine.copies:
            copy.follow()
        counts, starts = mask[:, past:].sum(1), self._starts(sequences, past + slots, past)
        feed = Feed(self._cache, tokens, counts, positions[sequences, slots], starts)
        logits = self._run(feed._replace(results=results) if count == 1 else feed)
        self._prompts = 1
        return logits

    def __call__(self, sequences: Tensor, results: Results) -> Tensor:
        positions, slot = self._positions + self._steps, self._mask.shape[1] + self._steps
        self._follow_ropes(positions)
        ones = np.ones_like(positions)
        starts = self._starts(np.arange(len(ones)), slot * ones, slot)
        logits = self._run(Feed(self._cache, sequences[:, -1], ones, positions, starts, results))
        self._steps += 1
        return logits

    def take_back(self) -> None:
        self._steps -= 1
        self._cache.take_back()

    def chain_obstacle(self) -> str | None:
        """Why several tokens in one step would not see what they do in turn, if they would not."""
        if any(kept and kept != window for kept, window in self._windows()):
            return "the cache keeps another window than the model's"
        follows_slots = self._engine.restart and self._positions.max() == self._mask.shape[1]
        if not follows_slots and any(rope.is_moving for rope in self._engine.ropes):
            return "the model's rope changes with the length"
        return None

    def tree_obstacle(self) -> str | None:
        if any(window for _, window in self._windows()) and has_gaps(self._mask, 0):
            return "a sliding window has padding between its tokens"
        return self.chain_obstacle()

    def clip(self, count: int) -> int:
        """As many of that many steps as come before a restart."""
        slot, restart = self._mask.shape[1] + self._steps, self._engine.restart
        return min(count, restart - slot) if restart and slot <= restart else count

    def speculate(
        self, speculator: Speculator, sequences: Tensor, room: int, choosing: Choosing
    ) -> Speculation:
        """On a fork, so that an error leaves these steps whole. `resume` takes it up."""
        positions = self._positions + self._steps
        return speculator.begin(self._cache.fork(), sequences, positions, room, choosing)

    def check(self, sequences: Tensor, count: int) -> Tensor:
        """The results after each of one sequence's last tokens, which count only once accepted."""
        self._trial = self._cache.fork()
        feed = self._feed(self._trial, sequences, np.array([count]), self._steps + count)
        return self._run(feed._replace(results=Results.CHAIN))

    def accept(self, sequences: Tensor, count: int, rejected: int) -> None:
        self._trial.lengths -= rejected
        is_stale = rejected and self._step.recurrences  # a state cannot be cut short
        self.resume(self._cache.fork() if is_stale else self._trial, sequences, count)

    def resume(self, cache: Cache, sequences: Tensor, count: int) -> None:
        """Counts the last tokens of `sequences` as steps, and runs those that the cache lacks.

        An error leaves these steps as they were.
        """
        steps = self._steps + count
        if (lacking := self._tokens_before[:, -1] + steps - cache.lengths).any():
            self._run(self._feed(cache, sequences, lacking, steps))
        self._cache, self._steps = cache, steps

    def _feed(self, cache: Cache, sequences: Tensor, counts: np.ndarray, steps: int) -> Feed:
        """Each sequence's last tokens, up to that number of steps."""
        owners, back = np.nonzero(np.arange(-counts.max(), 0) >= -counts[:, None])
        back -= counts.max()
        tokens = sequences[owners, back].to(self._step.device)
        starts = self._starts(owners, self._mask.shape[1] + steps + back, 0)
        return Feed(cache, tokens, counts, self._positions[owners] + steps + back, starts)

    def _windows(self) -> list[tuple[int | None, int | None]]:
        """For each group: the cache's, and the model's."""
        return [
            (kept, each.window) for kept, each in zip(self._kept, self._step.groups, strict=True)
        ]

    def hand_over(self) -> None:
        """Brings the request's cache up to date."""
        if self._prompts + self._steps:
            mask = np.pad(self._mask, ((0, 0), (0, self._steps)), constant_values=True)
            hand_over(self._request.cache.layers, self._step, Pages(self._cache, mask))

    def leave(self) -> None:
        """Readies the request to go on in another way."""
        self.hand_over()
        if self._prompts + self._steps:
            self._request.skip(self._prompts + self._steps)

    def _take_up(self, mask: np.ndarray) -> None:
        layers = self._request.cache.layers
        if shows_padding(layers, mask):
            self._engine.tell(
                "the attention mask shows tokens that were padding when the cache was filled. They "
                "were never computed, and read as zeros. Pass the same mask over them in each turn."
            )
        self._cache = take_up(layers, self._step, mask)
        pairs = enumerate(self._windows())
        self._cache.evicting = [i for i, (kept, window) in pairs if kept and kept == window]

    def _run(self, feed: Feed) -> Tensor:
        if not self._steps and not self._executor.is_ready(feed):
            self._engine.confirm(self._request.model)
        return self._executor(feed, ahead=min(max(0, self._room - self._steps - 1), HEADROOM))

    def _follow_ropes(self, positions: np.ndarray, all_of_them: bool = False) -> None:
        for rope in self._engine.ropes:
            if all_of_them or rope.is_moving:
                rope.follow(int(positions.max()))

    def _starts(self, sequences: np.ndarray, slots: np.ndarray, past: int) -> np.ndarray:
        starts, known = np.zeros((len(self._kept), len(slots)), np.int64), self._mask.shape[1]
        for index, (group, kept) in enumerate(zip(self._step.groups, self._kept, strict=True)):
            if group.window or kept:
                # A cache that keeps only a window narrows the plain model's sight too.
                first = slots - group.window + 1 if group.window else 0 * slots
                first = np.maximum(first, oldest_slot(kept, past))
                in_prompt = np.minimum(first, known)
                starts[index] = self._tokens_before[sequences, in_prompt] + first - in_prompt
        return starts


def mask_of(inputs: dict[str, Any], past: int) -> np.ndarray:
    """bool [sequences, slots], over the cache and the new tokens."""
    (batch, count), mask = new_tokens(inputs).shape[:2], inputs.get("attention_mask")
    shown = True if mask is None else mask.cpu().ne(0).numpy()
    return np.broadcast_to(shown, (batch, past + count))


def has_gaps(mask: np.ndarray, past: int) -> bool:
    """Whether any new slot is padding that comes after a token."""
    return bool((~mask & (mask.cumsum(1) > 0))[:, past:].any())
