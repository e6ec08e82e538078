"""What the layers share that stand in a DynamicCache for the runtime's memory."""

from collections.abc import Sequence
from typing import Any

from ....runtime import Step
from ....runtime.ops import Op


class LazyLayer:
    """It makes the tensors of a `plain` layer when they are asked for, and is one from then on.

    List it after the plain class among the bases, or Python refuses to swap the two classes.
    """

    plain: type

    def make_plain(self) -> Any:
        self.__dict__, self.__class__ = self._plain_state(), self.plain
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copies and pickles are plain layers."""
        return object.__new__, (self.plain,), self._plain_state()

    def _plain_state(self) -> dict[str, Any]:
        raise NotImplementedError


def on_demand(name: str) -> Any:
    def read(layer: LazyLayer) -> Any:
        return getattr(layer.make_plain(), name)

    return property(read, lambda layer, value: setattr(layer.make_plain(), name, value))


def layers_of(ops: Sequence[Op], layers: Sequence[Any], step: Step) -> list[Any]:
    """The layers of a cache that belong to these ops. It may lack some at its end."""
    wanted, pairs = set(ops), zip(layers, step.layers, strict=False)
    return [layer for layer, own in pairs if not wanted.isdisjoint(own)]
