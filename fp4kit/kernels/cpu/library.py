"""Loads the C kernel, which the package's build makes if it finds a compiler."""

import ctypes
import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

TASK = struct.Struct("6P6q")  # Task, in task.h


class Kernel(NamedTuple):
    """The functions take a packed TASK, and return whether they ran out of memory."""

    lanes: int
    multiply: Callable[[bytes], int]
    expand: Callable[[bytes], int]


def library_path() -> Path | None:
    return next(Path(__file__).parent.glob("_kernel*.so"), None)


@functools.cache
def torch_parallel() -> ctypes.c_void_p | None:
    """The entry point of the OpenMP runtime that torch uses, whatever its file is called."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p)
    except (OSError, AttributeError):
        return None


@functools.cache
def load_kernel(instruction_set: str) -> Kernel | str:
    """The kernel, or why there is none."""
    if (path := library_path()) is None:
        return "fp4kit was installed without its C kernel. Install gcc or clang, and reinstall it"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"the C kernel does not load ({error}). Reinstall fp4kit"
    library.fp4kit_instruction_set.restype = ctypes.POINTER(ctypes.c_int)
    found = library.fp4kit_instruction_set(instruction_set.encode())
    if not found:
        return f"this processor lacks {instruction_set}"
    multiply, expand = (
        functools.partial(function, found, torch_parallel())
        for function in (library.fp4kit_multiply, library.fp4kit_expand)
    )
    return Kernel(found[0], multiply, expand)
