"""The libraries that only some kinds of data need."""

import importlib
from typing import Any


def import_extra(module: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ValueError(
            f"reading {needed_for} needs fp4kit's `data` extra: pip install {package}"
        ) from None
