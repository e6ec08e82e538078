"""Takes one expert's gate, up or down projection out of tensors that hold more than that.

| Writer                   | Codes                                                    |
|--------------------------|----------------------------------------------------------|
| Quark, for gpt-oss       | experts.<i>.gate_up_proj.weight      [N, K/2]            |
| ModelOpt, for Llama 4    | experts.gate_up_proj                 [E, K/2, N]         |
| ModelOpt, for Step       | moe.gate_proj.weight                 [E, N, K/2]         |
| llmcompressor, repacked  | experts.gate_up_proj.weight_packed   [E, N, K/2]         |
"""

from dataclasses import dataclass

from torch import Tensor


def stack_grid(shape: tuple[int, ...], is_transposed: bool) -> tuple[int, ...]:
    """A stack's tensor as experts, rows and columns. A size of 1 serves them all."""
    if is_transposed and len(shape) == 3:
        return shape[0], shape[2], shape[1]
    return shape + (1,) * (3 - len(shape))


@dataclass(frozen=True)
class ExpertCut:
    expert: int | None  # None if the tensors are one expert's
    way: int = 0  # 0 for gate and 1 for up, if the tensors hold both
    ways: int = 1
    alternates: bool = False  # whether the model interleaves gate's and up's rows

    def of(self, tensor: Tensor, is_transposed: bool, in_halves: bool) -> Tensor:
        if self.expert is not None:
            grid = stack_grid(tuple(tensor.shape), is_transposed)
            tensor = tensor.mT if is_transposed and tensor.ndim == 3 else tensor.view(grid)
            tensor = tensor[self.expert if len(tensor) > 1 else 0]
        if tensor.ndim and len(tensor) > 1:
            if self.alternates and not in_halves:
                tensor = tensor[self.way :: self.ways]
            else:
                tensor = tensor.chunk(self.ways)[self.way]
        return tensor.contiguous()
