"""The decode loop while the runtime speculates.

The GPU adds several tokens a step, and runs ahead. The host hands them to the criteria and the
streamer one at a time, as transformers' loop would, and then cuts the cache back to those.
"""

from typing import Any

import torch
from torch import Tensor

from ...runtime import CaptureError
from ...runtime.drafts import Choosing
from ...runtime.sampling import NoTokenError
from .engine import Engine
from .steps import NAN_IN_A_DRAFT, Steps
from .stops import Stops


class Trees:
    """One call's. `is_on` turns false if the loop must go on without drafts."""

    def __init__(self, engine: Engine, steps: Steps, choosing: Choosing) -> None:
        self._engine, self._steps, self._choosing, self.is_on = engine, steps, choosing, True

    def go_on(self, sequences: Tensor, stops: Stops, streamer: Any) -> Tensor:
        """The sequences, after as many tokens as one run can add."""
        engine, way, start = self._engine, self._steps.fused, sequences.shape[1]
        if way is None:
            self.is_on = not self._steps.has_started  # else it has said why it is not fused
            return sequences
        if cause := way.tree_obstacle():
            self._turn_off(cause)
        room = way.clip((stops.longest or 2**31) - start)
        if cause or room < 1:
            return sequences

        text, length = sequences.to("cpu", torch.long), start
        try:  # The first table takes steps of a size of its own.
            speculation = way.speculate(engine.speculator, text, room, self._choosing)
        except CaptureError as error:
            self._give_up(f"the steps for their first table cannot be captured ({error})")
            return sequences
        text = torch.nn.functional.pad(text, (0, speculation.room))
        try:
            while length < text.shape[1] and not stops.is_done:
                column = stops.note(speculation.take(~stops.is_padded), length + 1)
                text[:, length], length = column, length + 1
                stops.ask_from_host(text[:, :length], sequences.device)
                if streamer is not None:
                    streamer.put(column)
        except CaptureError as error:
            self._give_up(f"a draft's check cannot be captured ({error})")
        except NoTokenError:
            self._turn_off(NAN_IN_A_DRAFT)
        finally:
            if self._steps.returns_cache or not stops.is_done:
                fed, count = text[:, : length - 1], length - start
                with self._steps.catching_up(fed, count):
                    way.resume(speculation.close(count), fed, count)
        return text[:, :length].contiguous().to(sequences.device)

    def _give_up(self, cause: str) -> None:
        """For later calls too."""
        self._engine.release()
        self._engine.draft_failure = cause
        self._turn_off(cause)

    def _turn_off(self, cause: str) -> None:
        self._engine.tell_of_no_drafts(cause)
        self.is_on = False
