"""Runs `transformers serve` with our way to load its model. The hook is private to transformers."""

import sys
from typing import Any, ClassVar

from transformers.cli.serving import model_manager

from .environment import summarize
from .generate import load_for_decoding
from .hub.private import overriding

# 5.17's manager loads models itself. Later ones send a pickled loader to a process of its own.
_HOOK = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_Base: Any = getattr(model_manager, _HOOK)


class _Loader(_Base):  # type: ignore[misc]
    next_arguments: ClassVar[tuple[Any, ...]] = ()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._arguments = self.next_arguments
        super().__init__(*arguments, **options)

    def _load_model(self, model_id: str, **_: Any) -> Any:
        name = self._arguments[0]
        if model_id not in (name, f"{name}@main"):
            raise ValueError(f"this server runs {name}, and cannot load {model_id}")
        model = load_for_decoding(*self._arguments)
        print(f"Serving {name}: {summarize(model)}", file=sys.stderr, flush=True)
        return model


def serve(name: str, format: Any, dtype: str, device: str | None, host: str, port: int) -> None:
    """Answer OpenAI requests for one model, in turn, until interrupted."""
    from transformers.cli.serve import Serve

    _Loader.next_arguments = (name, format, dtype, device)
    with overriding(model_manager, **{_HOOK: _Loader}):
        Serve(force_model=name, host=host, port=port)
