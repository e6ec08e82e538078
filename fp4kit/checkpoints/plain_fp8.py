"""`quant_method: fp8`: in blocks, as DeepSeek-V3 and Qwen publish it, or with a scale a tensor."""

from pydantic import PositiveInt

from .schema import Schema
from .scheme import Dialect, Json, Scheme


class _Config(Schema):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


def has_fp4(content: Json) -> bool:
    return False


def read(content: Json) -> Dialect:
    scheme = Scheme("fp8", block=_Config.read(content).weight_block_size, fp8_activations=True)
    scales = ("weight_scale_inv", "weight_scale", "scale")  # each is a multiplier
    return Dialect("FP8", "not recorded", lambda _: [scheme], scales=scales)
