"""compressed-tensors' transform_config: the rotations that must run at inference."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from .patterns import Patterns
from .schema import QUANTIZATION, OneOrMore, Schema
from .scheme import Json, spellings, unsupported
from .store import Header, TensorStore

PER_BLOCK = "fp4kit-per-block"  # our own type: each block of the features has its own matrix
_TYPES = ("hadamard", "random-hadamard", "random-matrix", PER_BLOCK)
_FOLDED, RUN_TIME = ("weight_input", "weight_output"), ("input", "output")


class _Entry(Schema):
    location: str
    targets: OneOrMore[str] = Field(default_factory=list)
    ignore: OneOrMore[str] = Field(default_factory=list)
    inverse: bool = False


class _Group(Schema):
    type: str
    apply: list[_Entry]
    randomize: bool = False
    head_dim: NonNegativeInt | None = None


class _Config(Schema):
    config_groups: dict[str, _Group] = Field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class TransformRule:
    """One entry of a group's "apply" list."""

    group: str
    type: str
    location: str
    targets: Patterns
    ignore: Patterns
    inverse: bool
    permuted: bool
    size: int | None  # of a block; None is the whole width

    def applies_to(self, names: Collection[str], classes: Collection[str]) -> bool:
        """`names` are all of one module."""
        known = [spelling for name in names for spelling in spellings(name)]
        is_target = any(self.targets.find(name, classes) for name in known)
        return is_target and not any(self.ignore.find(name, classes) for name in known)

    def key(self, module: str, part: str) -> str:
        return f"{module}.{self.group}_{self.location}.{part}"


def read_rules(config: Json | None) -> list[TransformRule]:
    rules, place = [], f"{QUANTIZATION}.transform_config"
    for name, group in _Config.read(config or {}, place).config_groups.items():
        if group.type not in _TYPES:
            raise unsupported(f"type of transform {name}", group.type)
        for index, entry in enumerate(group.apply):
            if entry.location not in (*_FOLDED, *RUN_TIME):
                raise unsupported(f"location of transform {name}", entry.location)
            field = f"{place}.config_groups.{name}.apply.{index}"
            targets = Patterns(entry.targets, f"{field}.targets")
            ignore = Patterns(entry.ignore, f"{field}.ignore")
            permuted = group.randomize and group.type != "random-matrix"
            details = (entry.inverse, permuted, group.head_dim)
            rules.append(TransformRule(name, group.type, entry.location, targets, ignore, *details))
    return rules


class Transforms:
    """Finds each layer's matrix. One that layers share is stored once, under any one of them."""

    def __init__(self, config: Json | None, headers: Mapping[str, Header]) -> None:
        self.all_rules = read_rules(config)
        self.rules = [rule for rule in self.all_rules if rule.location in RUN_TIME]
        self._headers = headers
        self._matrices: dict[tuple[object, ...], Tensor] = {}
        self._stored: dict[str, tuple[TransformRule, str]] = {}
        for rule in self.rules:
            pattern = re.compile(rf"(.*){re.escape(rule.key('', ''))}(weight|perm)")
            for match in filter(None, map(pattern.fullmatch, headers)):
                if rule.applies_to([match[1]], ("Linear",)):
                    self._stored[match[0]] = rule, match[2]

    @property
    def keys(self) -> Collection[str]:
        return self._stored

    def rule_for(
        self, names: list[str], classes: Collection[str], location: str
    ) -> TransformRule | None:
        found = [r for r in self.rules if r.location == location and r.applies_to(names, classes)]
        if len(found) > 1:  # config.json's sorted keys have lost their order
            groups = " and ".join(rule.group for rule in found)
            raise unsupported(f"stack of transforms on the {location} of {names[0]}", groups)
        return found[0] if found else None

    def matrix(self, store: TensorStore, rule: TransformRule, name: str, width: int) -> Tensor:
        """H, for blocks @ H / sqrt(n). Layers that share a matrix get the same object."""
        size = rule.size or width
        if width % size:
            raise ValueError(f"transform {rule.group}'s block of {size} does not divide {width}")
        shape = (width // size, size, size) if rule.type == PER_BLOCK else (size, size)
        weight = self._find(store, rule, name, "weight", shape)
        order = self._find(store, rule, name, "perm", (size,)) if rule.permuted else None
        identity = (rule.type, rule.inverse, size, weight, order)
        if identity not in self._matrices:
            matrix = sylvester(size) if weight is None else store.read(weight).double()
            if not matrix.isfinite().all():
                raise ValueError(f"{weight} holds NaN or infinity")
            if order is not None:
                indices = store.read(order).long()
                if not torch.equal(indices.sort().values, torch.arange(size)):
                    raise ValueError(f"{order} is not a permutation")
                matrix = matrix[..., indices, :][..., indices]
            if rule.type == "random-matrix":  # stored ready to use, even if inverse
                matrix = matrix * math.sqrt(size)
            elif rule.inverse:
                matrix = matrix.mT
            self._matrices[identity] = matrix.float().contiguous()
        return self._matrices[identity]

    def _find(
        self, store: TensorStore, rule: TransformRule, name: str, part: str, shape: tuple[int, ...]
    ) -> str | None:
        own = rule.key(name, part)
        if own in self._stored:
            if self._headers[own].shape != shape:
                found = list(self._headers[own].shape)
                raise ValueError(f"{own} has shape {found}, but should have {list(shape)}")
            return own
        shared = [
            key
            for key, (owner, kind) in self._stored.items()
            if (owner.group, kind, self._headers[key].shape) == (rule.group, part, shape)
            and (rule.type != "random-matrix" or owner.inverse == rule.inverse)
        ]
        if any(not torch.equal(store.read(key), store.read(shared[0])) for key in shared[1:]):
            raise ValueError(
                f"the checkpoint lacks {own}, and other layers' differ from each other"
            )
        is_known = (rule.type, part) == ("hadamard", "weight") and shape[0].bit_count() == 1
        if not shared and not is_known:
            raise ValueError(
                f"the checkpoint lacks {own}, or another {list(shape)} for it to share"
            )
        return shared[0] if shared else None


def sylvester(size: int) -> Tensor:
    """The Hadamard matrix of a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


Rule = TransformRule  # its name in 0.2.0
