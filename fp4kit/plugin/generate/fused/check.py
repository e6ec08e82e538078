"""Compares a fused step with the model's own forward, layer by layer.

Each eager layer is given the step's input and the step's choice of experts. Errors then neither add
up nor tip a router, so the bound can be tight enough to find one wrong layer.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....runtime import Executor, Feed
from ....runtime.ops import AddExperts, Flow, Op
from ...families import Reading

_TOKENS, _STEPS = 100, 3  # enough to cross into a second page
_TOLERANCE = 0.04
# A rounding can tip an activation to the next code, and the two ways may round different products.
_ROUNDED_TOLERANCES = {"fp4": 0.4, "fp8": 0.15}


def find_mismatch(model: Any, reading: Reading, executor: Executor) -> str | None:
    """The name of the first module whose result the step does not give, if any."""
    step, seed = reading.step, torch.Generator().manual_seed(0)
    config = model.config.get_text_config(decoder=True)
    count = min(_TOKENS, config.max_position_embeddings)  # past which a dynamic rope would move
    ids = torch.randint(config.vocab_size, [count], generator=seed, device="cpu").to(step.device)
    with executor.compiling(1, count - _STEPS):
        model(input_ids=ids[None], use_cache=False)  # which compiles its own kernels meanwhile
    traces, logits = _trace(ids, reading, executor)
    wrong: list[nn.Module] = []

    def compare_embedding(_: nn.Module, inputs: Any) -> Any:
        (ours,) = traces[step.ops[0]]
        if not _is_close(ours, inputs[0][0], 0, _TOLERANCE):
            wrong.append(model.get_input_embeddings())
        return ours[None], *inputs[1:]

    def compare_layer(ours: Tensor, layer: nn.Module, inputs: Any, theirs: Tensor) -> Tensor:
        base = inputs[0][0].float() * getattr(layer, "layer_scalar", 1)
        if not _is_close(ours, theirs[0], base, _tolerance(layer)):
            wrong.append(layer)
        return ours[None]

    def hold_routing(chosen: Tensor, weights: Tensor, experts: nn.Module, inputs: Any) -> Any:
        # Near-ties change a few choices, and hardly any weight, unless a bias ranks the experts
        # or each has a scale. So the tokens with the same choice count, if they are enough.
        x, their_chosen, their_weights = inputs
        shared = (chosen[:, :, None] == their_chosen[:, None]).any(2)
        counted = shared.all(1) | (shared.all(1).float().mean() < 0.25)
        ours, theirs = (each[counted].sort().values for each in (weights, their_weights))
        if shared.float().mean() < 0.7 or not _is_close(ours, theirs, 0, 2 * _tolerance(experts)):
            wrong.append(experts)
        return x, chosen, weights.to(their_weights.dtype)

    with contextlib.ExitStack() as hooks:
        first = reading.layers[0]
        hooks.enter_context(first.register_forward_pre_hook(_in_this_thread(compare_embedding)))
        for layer, ops in zip(reading.layers, step.layers, strict=True):
            hook = _in_this_thread(compare_layer, traces[ops[-1]][0])
            hooks.enter_context(layer.register_forward_hook(hook))
            for op in ops:
                if isinstance(op, AddExperts) and isinstance(op.module, nn.Module):
                    hook = _in_this_thread(hold_routing, *traces[op][1:])
                    hooks.enter_context(op.module.register_forward_pre_hook(hook))
        output = model(input_ids=ids[None], use_cache=False, return_dict=True)

    head, wanted = model.get_output_embeddings(), output.logits[0, -len(logits) :].float()
    if not _is_close(logits, wanted, wanted.mean(1, keepdim=True), _tolerance(head)):
        wrong.append(head)
    names = {module: name for name, module in model.named_modules()}
    return names[wrong[0]] if wrong else None


def _trace(
    ids: Tensor, reading: Reading, executor: Executor
) -> tuple[dict[Op, list[Tensor]], Tensor]:
    """A prompt and a few steps: the stream and routing after each op, and the logits of each."""
    step, seen = reading.step, defaultdict[Op, list[list[Tensor]]](list)
    cache, logits = step.new_cache(1), []

    def watch(count: int, op: Op, flow: Flow) -> None:
        routing = flow.routing if isinstance(op, AddExperts) else ()
        seen[op].append([each[:count].clone() for each in (flow.hidden, *routing)])

    for rope in reading.ropes:
        rope.follow(len(ids) - 1)
    windows = np.array([[group.window or len(ids)] for group in step.groups])
    for positions in np.split(np.arange(len(ids)), range(len(ids) - _STEPS, len(ids))):
        tokens, count = ids[positions[0] : positions[-1] + 1], len(positions)
        feed = Feed(cache, tokens, np.array([count]), positions, (positions - windows + 1).clip(0))
        logits.append(executor(feed, watch=functools.partial(watch, count)).clone())
    traces = {
        op: [torch.cat(parts) for parts in zip(*runs, strict=True)] for op, runs in seen.items()
    }
    return traces, torch.cat(logits)


def _is_close(ours: Tensor, theirs: Tensor, base: Tensor | float, tolerance: float) -> bool:
    """Relative to what was added to `base`: in the median token of all, and of the decode steps."""
    rounding = torch.finfo(theirs.dtype).eps * theirs.float().norm(dim=1)
    allowed = tolerance * (theirs.float() - base).norm(dim=1) + rounding
    is_close = (ours.float() - theirs).norm(dim=1) <= allowed
    return all(part.float().mean() > 0.5 for part in (is_close, is_close[-_STEPS:]))


def _tolerance(layer: nn.Module) -> float:
    modes = (str(vars(module).get("activations")) for module in layer.modules())
    return max(_ROUNDED_TOLERANCES.get(mode, _TOLERANCE) for mode in modes)


def _in_this_thread(hook: Any, *given: Tensor) -> Any:
    """Other threads may be calling the model too."""
    thread = threading.get_ident()
    return lambda *rest: hook(*given, *rest) if threading.get_ident() == thread else None
