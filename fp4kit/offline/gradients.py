"""A backward pass through the unquantized model, with one decoder layer in memory at a time.

Each layer is an activation checkpoint that reads its own weights, on the way forward and again on
the way back. In between, its input waits on disk.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from ..kernels.cpu.widening import widened_products
from ..plugin.layers.build import is_conv1d
from .shelf import Shelf
from .source import DenseModel

Receiver = Callable[[str, Tensor, int], None]


def backpropagate(
    dense: DenseModel,
    layers: str,
    windows: Tensor,
    seed: int,
    shelf: Shelf,
    progress: bool,
    receive: Receiver,
) -> None:
    """The loss is the cross-entropy with labels that are drawn from the model's own predictions.

    Args:
        windows: on the device to use.
        receive: gets each linear layer's name, the gradient of its output as [tokens, N], and K.
    """
    count = len(dense.skeleton.get_submodule(layers))
    bar = tqdm(desc="Gradients", total=2 * count, unit="layer", disable=not progress)

    def run_layer(name: str, options: dict[str, Any], *arguments: Any) -> Any:
        bar.update()
        layer = dense.module(name, windows.device)
        for inner, module in layer.named_modules(prefix=name):
            if isinstance(module, nn.Linear) or is_conv1d(module):
                module.register_forward_hook(functools.partial(_watch, inner, receive))
        # The backward pass runs this again, outside its caller's mode, and must meet the same ops.
        with widened_products(windows.device, dense.dtype):
            return layer(*arguments, **options)

    def stand_in(name: str, *arguments: Any, **options: Any) -> Any:
        function = functools.partial(run_layer, name, options)
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)

    with bar, torch.inference_mode(False), torch.enable_grad():
        model, windows = dense.module("", windows.device, without=layers), windows.clone()
        for index, hollow in enumerate(model.get_submodule(layers)):
            hollow.forward = functools.partial(stand_in, f"{layers}.{index}")
        embedding = model.get_input_embeddings()
        embedding.register_forward_hook(lambda _, __, output: output.requires_grad_().clone())
        decoder = model.get_submodule(layers.rpartition(".")[0])
        with _saving_on(shelf):
            output = decoder(input_ids=windows, use_cache=False)
        generator = torch.Generator(windows.device).manual_seed(seed % 2**64)
        gradients = [
            _through_head(model, decoder, type(output), ids, hidden, generator)
            for ids, hidden in zip(windows.split(1), output[0].detach().split(1), strict=True)
        ]
        output[0].backward(torch.cat(gradients))


def _watch(name: str, receive: Receiver, _: nn.Module, inputs: Any, output: Any) -> None:
    if inputs and isinstance(output, Tensor) and output.requires_grad:  # a router gives a tuple
        width = inputs[0].shape[-1]
        output.register_hook(lambda each: receive(name, each.reshape(-1, each.shape[-1]), width))


def _through_head(
    model: Any, decoder: Any, kind: type, ids: Tensor, hidden: Tensor, generator: torch.Generator
) -> Tensor:
    """The gradient of one window's last hidden states. The model may cap or scale its logits."""
    decoder.forward = lambda *_, **__: kind(last_hidden_state=hidden)
    hidden.requires_grad_()
    logits = model(input_ids=ids, use_cache=False).logits.flatten(0, -2).float()
    if not logits.amax().isfinite():
        raise ValueError("the model gives logits of NaN. If it overflows float16, use bfloat16.")
    labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
    loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
    return torch.autograd.grad(loss, hidden)[0]


@contextlib.contextmanager
def _saving_on(shelf: Shelf) -> Iterator[None]:
    """What autograd saves for the backward pass goes to disk."""
    names = (f"saved-{number}" for number in itertools.count())

    def pack(tensor: Tensor) -> tuple[str, torch.device]:
        shelf.put(name := next(names), {name: tensor.detach()})
        return name, tensor.device

    def unpack(packed: tuple[str, torch.device]) -> Tensor:
        name, device = packed
        return shelf.take(name)[name].to(device)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
