"""gpt-oss's own layout: MXFP4 experts, each projection stacked in one tensor."""

from ..formats import Format
from .schema import Signed
from .scheme import Dialect, Json, Scheme


def can_hold(format: Format) -> bool:
    return format.code_bits == 4 and format.has_exponent_scales


def has_fp4(config: Json) -> bool:
    return True


def read(config: Json) -> Dialect:
    def schemes_of(name: str) -> list[Scheme]:
        is_stack = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        return [Scheme("mxfp4")] if is_stack else []

    return Dialect("gpt-oss", Signed.read(config).writer or "not recorded", schemes_of)
