"""The decode loop. The GPU never waits for the host in it.

A token is picked on the GPU, and the forward for it is launched at once. Only then does the host
look at the token, for the streamer and to learn whether to stop. If so, that forward is taken back.
Processors, criteria and random numbers thus see just what they would in transformers' loop.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .request import pad_token
from .sampler import Sampler
from .steps import Steps
from .stops import Stops
from .trees import Trees


class Decoded(NamedTuple):
    sequences: Tensor
    scores: tuple[Tensor, ...] | None
    logits: tuple[Tensor, ...] | None


def decode(
    steps: Steps,
    logits: Tensor,
    sequences: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    trees: Trees | None,
) -> Decoded:
    """Goes on from the prefill's `logits`."""
    device, wants = sequences.device, config.return_dict_in_generate
    all_scores: tuple[Tensor, ...] | None = () if wants and config.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if wants and config.output_logits else None
    sampler = Sampler(processors, config.do_sample, all_scores is not None, logits.to(device))
    stops = Stops(criteria, pad_token(config), len(sequences))

    while not stops.is_done:
        logits = logits.to(device)
        tokens, receive, scores = sampler(sequences, logits)
        if all_scores is not None:
            all_scores += (scores.clone(),)
        if all_logits is not None:
            all_logits += (logits.clone(),)
        sequences = torch.cat([sequences, stops.padded(tokens)[:, None]], 1)
        stops.ask_on_device(sequences, all_scores)

        trees = trees if trees and trees.is_on else None
        is_ahead = steps.can_run_ahead and sequences.shape[1] != stops.longest and not trees
        if is_ahead:
            logits = steps(sequences)
        is_needed = False
        try:
            column = stops.note(receive(), sequences.shape[1])
            if streamer is not None:
                streamer.put(column)
            is_needed = not stops.is_done
        finally:
            if is_ahead and not is_needed:
                steps.take_back()
        if trees and is_needed:
            sequences = trees.go_on(sequences, stops, streamer)
        if not stops.is_done and not is_ahead:
            logits = steps(sequences)

    if streamer is not None:
        streamer.end()
    return Decoded(sequences, all_scores, all_logits)
