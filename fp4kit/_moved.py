"""Keeps the module paths of earlier releases importable, for their pickles and programs."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# A package's modules move with it.
_MOVED = {
    "fp4kit.plugin.dense": "fp4kit.plugin.patch.dense",
    "fp4kit.plugin.dense_experts": "fp4kit.plugin.layers.dense_experts",
    "fp4kit.plugin.experts": "fp4kit.plugin.layers.experts",
    "fp4kit.plugin.packed": "fp4kit.plugin.layers.packed",
    "fp4kit.plugin.placeholder": "fp4kit.plugin.layers.placeholder",
    "fp4kit.plugin.surgery": "fp4kit.plugin.layers.surgery",
    "fp4kit.plugin.transform": "fp4kit.plugin.layers.transform",
    "fp4kit.plugin.plan": "fp4kit.plugin.patch.plan",
    "fp4kit.plugin.report": "fp4kit.plugin.patch.report",
    "fp4kit.plugin.selection": "fp4kit.plugin.patch.selection",
    "fp4kit.plugin.subclass": "fp4kit.plugin.patch.subclass",
    "fp4kit.plugin.decode": "fp4kit.plugin.generate",
    "fp4kit.plugin.offline": "fp4kit.offline",
}


class _Aliases:
    """A finder and a loader that give the very module at the new path, not a second copy."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        for old, new in _MOVED.items():
            if name == old or name.startswith(f"{old}."):
                return ModuleSpec(name, self, loader_state=new + name.removeprefix(old))  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def install() -> None:
    sys.meta_path.insert(0, _Aliases())
