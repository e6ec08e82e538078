"""Captures a function as a CUDA graph, and leaves torch sound if that fails."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable

import torch

# During a capture torch refuses to draw random numbers, in any thread. Draws take this lock too.
CAPTURING = threading.RLock()
_ALLOCATION_FAILED = 2  # cudaErrorMemoryAllocation


def is_out_of_memory(error: BaseException) -> bool:
    """In torch's allocator, or in CUDA itself, which also needs memory to make a graph."""
    code = getattr(error, "error_code", None)
    return isinstance(error, torch.OutOfMemoryError) or code == _ALLOCATION_FAILED


def in_one_line(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


class CaptureError(RuntimeError):
    """A step failed on its way into a graph, and not for want of memory."""


class Recorder:
    """Its graphs share their temporary memory, so only one may run at a time."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Runs `step` once, so that it has compiled its kernels, then captures it."""
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                step()
                try:
                    self._capture(graph, step)
                except torch.OutOfMemoryError:
                    # During a capture, torch cannot free its cached blocks to make room.
                    torch.cuda.empty_cache()
                    graph = torch.cuda.CUDAGraph()
                    self._capture(graph, step)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise CaptureError(in_one_line(error)) from error
        finally:
            caller.wait_stream(self._stream)
        return graph.replay

    def _capture(self, graph: torch.cuda.CUDAGraph, step: Callable[[], None]) -> None:
        with CAPTURING, contextlib.ExitStack() as exits:
            if gc.isenabled():  # collecting an older graph would void the capture
                gc.disable()
                exits.callback(gc.enable)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            except BaseException:
                self._abandon(graph)
                raise
            graph.capture_end()

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """torch tidies its allocator and generator only after a capture that is still valid."""
        with contextlib.suppress(ImportError):
            from ..kernels.cuda.driver import restart_capture

            restart_capture(self._stream.cuda_stream)
        with warnings.catch_warnings(action="ignore"):  # that the graph is empty
            graph.capture_end()
