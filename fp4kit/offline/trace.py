"""Learns what a decoder does around its layers, by running it with stand-ins for them.

Whatever does not depend on a layer's result is kept as a constant, such as masks and positions.
The rest is kept as the operations that make it, to be run again on the real results.
"""

import copy
import functools
import re
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

# How a family's layers return their hidden states: alone, or in a tuple with so many more results.
_TAILS = (None, 1, 2)
_IN_PLACE = r".*[^_]_|__(setitem|iadd|isub|imul|itruediv)__"
_READS_VALUES = ("item", "tolist", "numpy", "nonzero", "__bool__", "__float__", "__int__")


class Slot:
    """Stands for a value that differs between the original model and the quantized one."""


Values = dict[Slot, Any]


class Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    results: list[Slot]
    is_in_place: bool = False

    def run(self, values: Values) -> None:
        (first, *rest), options = _filled((self.arguments, self.options), values)
        first = first.clone() if self.is_in_place else first  # it will be run again
        result = self.function(first, *rest, **options)
        results = [first] if self.is_in_place else _tensors_in(result)
        values.update(zip(self.results, results, strict=True))


class Call(NamedTuple):
    """Of one layer."""

    given: Slot  # the hidden states that the layer before it returned
    before: list[Operation]  # what the decoder computes between the two
    arguments: tuple[Any, ...]  # the first is the layer's own input
    options: dict[str, Any]
    tables: dict[Slot, Any]  # the first contents of tables that layers fill, as with shared keys
    results: list[Slot]  # such as the hidden states, and the tokens that sparse attention chose
    kept: set[Slot]  # what later calls need, besides the hidden states

    def run(self, layer: nn.Module, hidden: Tensor, earlier: Values) -> tuple[Tensor, Values]:
        """A layer runs many times, so what it is given stays as it was."""
        values = earlier | {self.given: hidden}
        for operation in self.before:
            operation.run(values)
        values |= {slot: copy.copy(values.get(slot, each)) for slot, each in self.tables.items()}
        (first, *rest), options = _filled((self.arguments, self.options), values)
        output = layer(first.clone(), *rest, **options)
        results = [output] if isinstance(output, Tensor) else output
        values.update(zip(self.results, results, strict=False))
        return results[0], {slot: each for slot, each in values.items() if slot in self.kept}


class Trace(NamedTuple):
    hidden: Tensor  # the first layer's input
    calls: list[Call | None]  # None for a layer that is passed over
    loops: bool  # whether layers run again after the last one


def trace(decoder: nn.Module, stack: nn.ModuleList, ids: Tensor) -> Trace | None:
    """None if the layers do not run in their order, each on the result of the one before."""
    for tail in _TAILS:
        tracer = _Tracer(stack, tail)
        try:
            with tracer:
                decoder(input_ids=ids, use_cache=False)
        except (_Untraceable, ValueError, LookupError, AttributeError, TypeError):
            if tracer.first is None:
                raise
            if not tracer.is_past_last:  # it may have taken a stand-in's result for another kind
                continue
        return None if tracer.first is None else Trace(tracer.first, tracer.finish(), tracer.loops)
    return None


class _Untraceable(Exception):
    pass


class _Tracer(TorchFunctionMode):
    def __init__(self, stack: nn.ModuleList, tail: int | None) -> None:
        self.first: Tensor | None = None
        self.loops = False
        self._depth, self._tail = len(stack), tail
        self._calls: list[Call | None] = []
        self._hidden = Slot()
        self._operations: list[Operation] = []
        self._slots = WeakIdKeyDictionary()  # of the tensors that depend on a layer's result
        self._tables: list[tuple[Any, Slot]] = []
        for index, layer in enumerate(stack):
            layer.forward = functools.partial(self._call, index)

    @property
    def is_past_last(self) -> bool:
        return len(self._calls) == self._depth

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if not any(each in self._slots for each in _tensors_in((arguments, options))):
            return function(*arguments, **options)
        (given, named), name = self._with_slots((arguments, options)), function.__name__
        is_in_place = bool(re.fullmatch(_IN_PLACE, name))
        if name in _READS_VALUES:
            raise _Untraceable  # the decoder's course depends on values that are made up
        if is_in_place and arguments[0] not in self._slots:
            raise _Untraceable  # calls that were recorded already may hold that constant
        result = function(*arguments, **options)
        if tensors := [arguments[0]] if is_in_place else _tensors_in(result):
            slots = [Slot() for _ in tensors]
            self._operations.append(Operation(function, given, named, slots, is_in_place))
            self._slots.update(dict(zip(tensors, slots, strict=True)))
        return result

    def _with_slots(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda each: self._slots.get(each, each), tree)

    def _call(self, index: int, /, *arguments: Any, **options: Any) -> Any:
        hidden, *rest = arguments or (options.pop("hidden_states", None),)
        self.loops = index < len(self._calls)
        if self.loops or not isinstance(hidden, Tensor):
            raise _Untraceable
        if self.first is None:
            self.first, source = hidden, self._hidden
        elif (source := self._slots.get(hidden)) is None or hidden.shape != self.first.shape:
            raise _Untraceable
        tables: dict[Slot, Any] = {}
        rest = [self._as_table(each, tables) for each in rest]
        options = {name: self._as_table(each, tables) for name, each in options.items()}
        given, named = self._with_slots(((source, *rest), options))
        results = [Slot() for _ in range(1 + (self._tail or 0))]
        self._calls += [None] * (index - len(self._calls))
        self._calls.append(
            Call(self._hidden, self._operations, given, named, tables, results, set())
        )
        self._operations = []
        output = self.first.clone()
        self._slots[output] = self._hidden = results[0]
        return output if self._tail is None else (output, *results[1:])

    def _as_table(self, argument: Any, tables: dict[Slot, Any]) -> Any:
        """A container is a table if it is empty, which under stand-ins it stays."""
        if not isinstance(argument, MutableMapping | list) or argument:
            return argument
        slot = next((slot for table, slot in self._tables if table is argument), None)
        if slot is None:
            self._tables.append((argument, slot := Slot()))
        tables[slot] = argument
        return slot

    def finish(self) -> list[Call | None]:
        """Results that nothing reads are not kept: attention weights would be too large."""
        needed = set[Slot]()
        for call in filter(None, reversed(self._calls)):
            call.kept.update(needed)
            made = {slot for each in call.before for slot in each.results}
            reads = [(each.arguments, each.options) for each in (*call.before, call)]
            needed |= {each for each in tree_leaves(reads) if isinstance(each, Slot)}
            needed -= {call.given, *made, *call.results}
        return self._calls + [None] * (self._depth - len(self._calls))


def _tensors_in(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _filled(tree: Any, values: Values) -> Any:
    return tree_map_only(Slot, values.__getitem__, tree)
