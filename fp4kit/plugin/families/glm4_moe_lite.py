"""GLM-4.7-Flash: DeepSeek-V3 in other sizes."""

from . import deepseek_v3

FAMILY = deepseek_v3.FAMILY
