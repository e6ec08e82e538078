"""The decode loop. The GPU never waits for the host in it.

A token is picked on the GPU, and the forward for it is launched at once. Only then does the host
look at the token, for the streamer and to learn whether to stop. If so, that forward is taken back.
Processors, criteria and random numbers thus see just what they would in transformers' loop.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.transfers import send_to_host
from .sampler import Sampler
from .steps import Steps
from .trees import NO_TOKEN, Trees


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
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad = config._pad_token_tensor
    pad = pad.to(device) if pads and pad is not None else None
    finished = torch.zeros(len(sequences), dtype=torch.bool, device=device)

    is_done = False
    while not is_done:
        logits = logits.to(device)
        tokens, scores = sampler(sequences, logits)
        if all_scores is not None:
            all_scores += (scores.clone(),)
        if all_logits is not None:
            all_logits += (logits.clone(),)
        if pad is not None:
            tokens = torch.where(finished, pad, tokens)
        sequences = torch.cat([sequences, tokens.clamp(min=0)[:, None]], 1)
        finished = finished | criteria(sequences, all_scores)
        receive = send_to_host(torch.stack([tokens, finished]))

        trees = trees if trees and trees.is_on else None
        is_ahead = steps.can_run_ahead and sequences.shape[1] != criteria.max_length and not trees
        if is_ahead:
            logits = steps(sequences)
        is_done = True
        try:
            is_done = _report(receive(), streamer)
        finally:
            if is_done and is_ahead:
                steps.take_back()
        if trees and not is_done:
            sequences, finished = trees.go_on(sequences, finished, pad, streamer)
            is_done = bool(finished.all())
        if not is_done and not is_ahead:
            logits = steps(sequences)

    if streamer is not None:
        streamer.end()
    return Decoded(sequences, all_scores, all_logits)


def _report(step: Tensor, streamer: Any) -> bool:
    """Whether every sequence has finished."""
    tokens, finished = step
    if tokens.min() < 0:
        raise RuntimeError(NO_TOKEN)
    if streamer is not None:
        streamer.put(tokens.clone())
    return bool(finished.all())
