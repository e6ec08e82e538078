"""What is known of a model, and its graphs, kept from call to call."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime import Executor, Graphs
from ...runtime.capture import in_one_line, is_out_of_memory
from ...runtime.drafts import Speculator
from .. import families
from ..families.copies import DenseCopy
from ..families.rope import RopeFollower
from . import obstacles, shortlist
from .fingerprint import Fingerprint
from .forward.graphs import ForwardGraphs
from .fused.check import find_mismatch


class ModelChangedError(Exception):
    """A call took the model for unchanged, and must begin again."""


class Engine:
    """Holds no reference to the model itself, and so dies with it.

    Attributes:
        fused: the executor of the fused step, if the model has one that works.
        ropes, copies, restart: those of its family's Reading.
        speculator: that of the fused step.
        draft_failure: why drafts have stopped for good, if they have.
        forward: the graphs for all else.
    """

    speculator: Speculator

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._told: set[str] = set()
        self._is_assumed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._fingerprint: Fingerprint | None = None
        self.fused: Executor | None = None
        self.ropes: Sequence[RopeFollower] = ()
        self.copies: Sequence[DenseCopy] = ()
        self._numbers: Sequence[Tensor] = ()
        self.restart: int | None = None
        self.draft_failure: str | None = None
        self._shortlist: shortlist.Shortlist | None = None
        vars(self).pop("speculator", None)
        self.forward = ForwardGraphs()

    def tell(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            warnings.warn(f"fp4kit: {notice}", stacklevel=1)

    def tell_of_unfused(self, cause: str) -> None:
        self.tell(f"decode steps are not fused, and so are slower, because {cause}")

    def tell_of_plain_loop(self, cause: str) -> None:
        self.tell(f"generate decodes without CUDA graphs, which is slow, because {cause}")

    def tell_of_no_drafts(self, cause: str) -> None:
        self.tell(f"generate checks no drafts, because {cause}")

    def ready_shortlist(self) -> str | None:
        """Brings the head's FP4 copy up to date, or says why there can be none."""
        if not self.fused:
            return "its steps are not fused"
        if self._shortlist:
            self._shortlist.follow()
        elif cause := shortlist.obstacle(self.fused.step.head):
            return cause
        else:
            self._shortlist = shortlist.Shortlist(self.fused.step.head)
        return None

    @property
    def is_in_turn(self) -> bool:
        return self._holder == threading.get_ident()

    @contextlib.contextmanager
    def turn(self, device: torch.device) -> Iterator[None]:
        """Calls share the memory, so they take turns."""
        with self._lock, contextlib.ExitStack() as exits:
            if device.type == "cuda":
                exits.enter_context(torch.cuda.device(device))
                # The next call may come on another stream.
                exits.callback(torch.cuda.current_stream().synchronize)
            try:
                self._holder = threading.get_ident()
                yield
            finally:
                self._holder, self._is_assumed = None, False

    def release(self) -> None:
        """Frees the graphs and their memory."""
        self.forward.release()
        if self.fused:
            self.fused.release()
            self.speculator.release()

    def assume_unchanged(self) -> bool:
        """Looking a model over takes a millisecond, which a replay of the prompt's graph hides.

        If this agrees, call `confirm` after that replay, and before anything else runs the model.
        """
        self._is_assumed = bool(self.fused and self._fingerprint and self._fingerprint.is_in_place)
        return self._is_assumed

    def confirm(self, model: Any) -> None:
        is_due, self._is_assumed = self._is_assumed, False
        if is_due and self._fingerprint and not self._fingerprint.matches(model):
            raise ModelChangedError

    def follow(self, model: Any) -> str | None:
        """Starts afresh if the model has changed. Says why no graph can serve it, if none can."""
        if not (self._fingerprint and self._fingerprint.matches(model)):
            self._start_afresh()
            self.forward.refusal = obstacles.of_model(model)
            if not self.forward.refusal and (cause := self._fuse(model)):
                self.tell_of_unfused(cause)
            self._fingerprint = Fingerprint(model, bool(self.fused), self._numbers)
        return None if self.fused else self.forward.refusal

    def _fuse(self, model: Any) -> str | None:
        try:
            reading = families.read(model)
        except families.UnfusableError as error:
            return str(error)
        if cause := Graphs.obstacle(reading.step):
            return cause
        executor = Graphs(reading.step)
        try:
            name = find_mismatch(model, reading, executor)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return f"the fused step fails ({in_one_line(error)})"
        if name:
            return f"{name} gives other results in the fused step than by itself"
        if apart := next((module for op in reading.step.ops for module in op.apart), None):
            name = next(name for name, module in model.named_modules() if module is apart)
            self.tell(f"decode steps are only partly fused, as {name} must run by itself")
        self.fused, self.ropes, self.restart = executor, reading.ropes, reading.restart
        text = model.config.get_text_config(decoder=True)
        self.speculator = Speculator(executor, text.vocab_size, getattr(text, "bos_token_id", 0))
        self.copies, self._numbers = reading.copies, reading.numbers
        return None
