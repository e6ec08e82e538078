"""The whole model on one device, to draw samples from: dense if that fits, and else in FP4."""

import warnings
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch

from ...plugin import optimize_decode
from ...plugin.patch.plan import PlanStep, dense_matrices
from ..recipe import Recipe
from ..solver import Solver
from ..source import DenseModel
from ..stream import find_decoder_layers

_ROOM = 1.15  # memory needed over the weights' size, with the cache and the logits


def load_author(dense: DenseModel, steps: list[PlanStep], device: torch.device) -> Any:
    from transformers import GenerationConfig

    dense = dense.unrotated()  # without GPTQ, a rotation makes FP4 far worse
    layers = find_decoder_layers(dense.skeleton)
    steps = [step for step in steps if step.name.startswith(f"{layers}.")]
    if _fits_dense(dense, steps, device):
        model = dense.module("", device)
    else:
        model = _plain_fp4(dense, layers, steps, device)
    model.generation_config = GenerationConfig()  # no penalties, and no token that ends a row
    if device.type == "cuda":
        optimize_decode(model)
    return model


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    module = torch.get_device_module(device)
    module.empty_cache()  # the driver counts what torch's allocator keeps as taken
    return module.mem_get_info(device)[0]


def _fits_dense(dense: DenseModel, steps: list[PlanStep], device: torch.device) -> bool:
    """Refuses a model that does not fit in FP4 either."""
    model, free = dense.skeleton, free_bytes(device)
    whole = (
        sum(each.numel() for each in map(model.state_dict().get, dense.stored_keys()))
        * dense.dtype.itemsize
    )
    if _ROOM * whole <= free:
        return True
    saved = 0
    for step in steps:
        for matrix in dense_matrices(model.get_submodule(step.name)):
            row_bytes = step.spec.row_bytes(matrix.shape[-1])
            saved += matrix.nbytes - matrix.shape[:-1].numel() * row_bytes
    needed = _ROOM * (whole - saved)
    if needed > free:
        raise ValueError(
            f"to write its own calibration text, this model needs {needed / 1e9:.1f} GB on "
            f"{device} even in FP4, where {free / 1e9:.1f} GB are free. Calibrate on data instead, "
            "which holds one layer at a time."
        )
    warnings.warn(
        f"fp4kit: the dense model does not fit on {device}, so its plain FP4 form writes the "
        "calibration text",
        stacklevel=1,
    )
    return False


def _plain_fp4(dense: DenseModel, layers: str, steps: list[PlanStep], device: torch.device) -> Any:
    model, solver = dense.module("", device, without=layers), Solver(dense, Recipe(), None, device)
    for index in range(len(model.get_submodule(layers))):
        part = f"{layers}.{index}"
        solution = solver.solve(part, [step for step in steps if step.name.startswith(f"{part}.")])
        model.set_submodule(part, dense.module(part, device, without=solution.modules))
        for name in solution.modules:
            model.set_submodule(name, solution.build(name, model.get_submodule(name), None))
    return model
