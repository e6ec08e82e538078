"""Our step, in the place of a vLLM model's forward."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.cuda.heuristics import bucket
from ...runtime import Graphs
from ...runtime.batch import Batch
from ..families import UnfusableError
from .modules import Apart
from .reader import EngineReader


class Forward:
    """It only launches, and never waits for the GPU, so vLLM captures it like any other forward.

    Raises UnfusableError with the cause if the loaded model has no step.
    """

    def __init__(self, model: nn.Module, config: Any) -> None:
        reader = EngineReader(model, config.model_config)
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
        self._blank = Batch._make(nothing for _ in Batch._fields)._replace(is_decode=False)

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
        batch = self._blank._replace(tokens=tokens, positions=positions)
        if self.has_kernels:
            return self.step.launch(batch)
        return self.step.reference(batch, self.step.new_cache(0))

    def _compile(self, most_tokens: int) -> None:
        """All sizes side by side, or each would hold up the capture or its first request."""
        # Layers are alike as a rule. An error here comes up again at the launch.
        ops, sizes = self.step.layers[0], {bucket(count + 1) for count in range(most_tokens)}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            for op, is_folded in [(ops[0], False), *((op, True) for op in ops)]:
                for size in sorted(sizes):
                    pool.submit(op.compile, size, is_folded)
