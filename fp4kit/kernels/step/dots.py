"""Products with a few dense rows, in float32: a router's, or the first of a LoRA."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..cuda.arguments import fill, structure
from ..cuda.compiler import Variant
from .launch import gpu_of, launch, vector
from .residual import NORM_THREADS, Norm, Stream, norm_fields, norm_macros, scaling_fields


def dot_rows(
    x: Tensor,
    matrices: Sequence[tuple[Tensor, float]],
    norm: Norm | None = None,
    also: Stream | None = None,
) -> Tensor:
    """norm(x) times each matrix and its factor, side by side. The launch fills `also` too.

    A matrix is of x's dtype or float32.
    """
    parts = [{"weight": vector(m), "rows": len(m), "factor": factor} for m, factor in matrices]
    rows = sum(len(matrix) for matrix, _ in matrices)
    results = x.new_empty(len(x), rows, dtype=torch.float)
    fields = {
        "x": x,
        "scaling": scaling_fields(norm),
        "matrices": parts,
        "results": results,
        "also": norm_fields(also) if also else {},
        "octets": x.shape[1] // 8,
        "rows": rows,
    }
    variant = dot_rows_variant(gpu_of(x).arch, x.dtype, x.shape[1], len(parts))
    argument = bytes(fill(structure("dot_rows", PARTS=len(parts)), fields))
    launch(variant, x, (rows + bool(also), len(x), 1), NORM_THREADS, argument)
    return results


def dot_rows_variant(arch: str, dtype: torch.dtype, width: int, parts: int) -> Variant:
    return Variant.of("dot_rows", arch, **norm_macros(dtype, width), parts=parts)
