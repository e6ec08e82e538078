"""Runs `model.generate` through the runtime, or else its decode steps as CUDA graphs."""

import warnings
from typing import TypeVar

from torch import nn

from ..patch.subclass import extend

Model = TypeVar("Model", bound=nn.Module)


def optimize_decode(model: Model, speculate: bool = False, head: str = "dense") -> Model:
    """Make `model.generate` and pipelines take the fast loop wherever they can. In place.

    Whatever takes a slower way says so once. Calling this again frees the graphs and their memory.

    Args:
        speculate: check drafts from the text so far in each step. The text is that of plain
            decoding, up to near-ties, and a sample has its distribution.
        head: with "shortlist", an FP4 copy of the head picks the rows that are scored, in greedy
            decoding and under a top-k up to 64. It can miss a token, though very rarely.
    """
    from .call import HEADS, Options  # transformers is slow to import
    from .hooks import fast_decoding, forget, generator_in

    if not isinstance(speculate, bool):
        raise TypeError(f"speculate must be True or False, not {speculate!r}")
    if head not in HEADS:
        raise ValueError(f"unknown head {head!r}: choose {' or '.join(map(repr, HEADS))}")
    generator = generator_in(model)
    if generator.device.type != "cuda":
        warnings.warn(
            f"fp4kit: optimize_decode changes nothing, as the model is on {generator.device}, not "
            "on a GPU. If you move it to one, call optimize_decode after that.",
            stacklevel=2,
        )
        return model
    forget(generator)
    Options(speculate, head).give_to(generator)
    extend(generator, fast_decoding)
    return model
