"""The bytes of a kernel's argument: a struct of addresses, then numbers."""

import struct
from collections.abc import Sequence

from torch import Tensor


def task(pointers: Sequence[Tensor | int | None], layout: str = "", *numbers: float) -> bytes:
    """`layout` is that of the numbers, as the struct module spells it."""
    addresses = (each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in pointers)
    return struct.pack(f"{len(pointers)}Q{layout}0Q", *addresses, *numbers)
