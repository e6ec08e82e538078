"""Scores loaded models, a window at a time."""

from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..kernels.cpu.widening import widened_products
from ..offline.data.limits import check_windows
from ..offline.scoring import Scores, Tally, predicts_text


@torch.inference_mode()
def evaluate(model: Any, windows: Tensor, reference: Any = None, progress: bool = True) -> Scores:
    models = [each for each in (model, reference) if each is not None]
    for each in models:
        if not predicts_text(each):
            raise ValueError(
                f"{each.name_or_path} is a {type(each).__name__}, but perplexity is for models "
                "that predict the next token of a text"
            )
        check_windows(windows, each)
    tally = Tally(*(each.name_or_path for each in models))
    for window in tqdm(windows, "Scoring", unit="window", disable=not progress):
        tally.add(window, *(_logits(each, window) for each in models))
    return tally.scores()


def _logits(model: Any, window: Tensor) -> Tensor:
    with widened_products(model.device, model.dtype):
        return model(window[None].to(model.device), use_cache=False).logits[0]
