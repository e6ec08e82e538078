"""Our step, in the place of a vLLM model's forward."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.cuda.heuristics import bucket
from ...runtime import Graphs
from ...runtime.batch import Batch
from ...runtime.ops import Op
from ..families import UnfusableError
from .attention import AttendInEngine
from .modules import Apart
from .reader import EngineReader


class Forward:
    """It only launches, and never waits for the GPU, so vLLM captures it like any other forward.

    Raises UnfusableError with the cause if the loaded model has no step.

    Attributes:
        end_graph: gets the result for a batch that our attention kernel can take in every layer.
    """

    end_graph: Callable[[Tensor], None] | None = None

    def __init__(self, model: nn.Module, config: Any) -> None:
        reader = EngineReader(model, config)
        self.step = step = reader.step()
        self.has_kernels = step.device.type != "cpu"
        if self.has_kernels:
            if reason := Graphs.obstacle(step):
                raise UnfusableError(reason)
            self._compile(config.scheduler_config.max_num_batched_tokens)
        # When vLLM sleeps it frees the model's memory, and later restores only weights and buffers.
        for index, tensor in enumerate(reader.constants):
            model.register_buffer(f"fp4kit_rope_{index}", tensor, persistent=False)
        # vLLM's attention layers know the sequences and their pages, so our batch names none.
        nothing = torch.empty(0, dtype=torch.long, device=step.device)
        self._blank = Batch(nothing, nothing, nothing, nothing, nothing, nothing, nothing, False)

    @property
    def apart(self) -> list[str]:
        """The names of the modules that no kernel of the step stands for."""
        modules = (each for op in self.step.ops for each in op.apart)
        return list(dict.fromkeys(each.name for each in modules if isinstance(each, Apart)))

    def __call__(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """Each token's last hidden state."""
        tokens = input_ids if inputs_embeds is None else inputs_embeds
        assert tokens is not None and intermediate_tensors is None
        if positions.ndim == 2:  # a multimodal rope's axes, which agree on text
            positions = positions[0]
        batch = self._blank._replace(tokens=tokens, positions=positions)
        if self.has_kernels:
            hidden = self.step.launch(batch).x
        else:
            hidden = self.step.reference(batch, self.step.new_cache(0)).x
        attentions = (op for op in self.step.ops if isinstance(op, AttendInEngine))
        if self.end_graph and all(op.decoding_pool(len(hidden), hidden.dtype) for op in attentions):
            self.end_graph(hidden)
        return hidden

    def _compile(self, most_tokens: int) -> None:
        """The ops side by side, or each size would hold up the capture or its first request."""
        sizes = sorted({bucket(count + 1) for count in range(most_tokens)})

        def compile_sizes(op: Op) -> None:
            for size in sizes:
                op.compile(size, True)

        # Layers of the same ops are alike as a rule. An error here comes up again at the launch.
        kinds = {tuple(map(type, layer)): layer for layer in self.step.layers}
        with ThreadPoolExecutor() as pool:
            pool.map(compile_sizes, chain(*kinds.values()))
