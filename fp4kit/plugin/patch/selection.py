"""Which layers of a model to quantize, and to which format."""

import fnmatch
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from ...formats import target_format

Pattern = str | re.Pattern[str]
Formats = str | Mapping[str, str | None]
Skip = Pattern | Iterable[Pattern] | None

HEADS = ("lm_head", "embed_out", "score", "classifier", "qa_outputs")
# Left dense by default: small or sensitive layers, which cost more accuracy than they save memory.
_DEFAULT_SKIPS = {
    "the output head": HEADS,
    "a router": ("router", "shared_expert_gate"),
    "part of a vision or audio tower": (
        *("vision_*", "*_vision", "visual", "vision", "image_encoder"),
        *("audio_tower", "multi_modal_projector", "mm_projector"),
    ),
}
_EXPERT_PARTS = ("gate_proj", "up_proj", "gate_up_proj", "down_proj")


def matches(pattern: Pattern, name: str) -> bool:
    """Whether a pattern names this module, or one that holds it.

    A name or a shell wildcard must cover whole parts of the dotted path, from any part on. A
    regular expression, compiled or after "re:", must match at the start.
    """
    if isinstance(pattern, re.Pattern) or pattern.startswith("re:"):
        regex = pattern if isinstance(pattern, re.Pattern) else pattern.removeprefix("re:")
        try:
            return re.match(regex, name) is not None
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def as_text(pattern: Pattern) -> str:
    """A pattern that matches the same names, and that JSON can hold."""
    if not isinstance(pattern, re.Pattern):
        return pattern
    flags = "".join(letter for letter in "aimsx" if pattern.flags & re.RegexFlag[letter.upper()])
    return f"re:(?{flags}){pattern.pattern}" if flags else f"re:{pattern.pattern}"


def _is_plain_name(pattern: str) -> bool:
    return not pattern.startswith("re:") and not set(pattern) & set("*?[")


@dataclass(frozen=True)
class FormatChoice:
    format: str | None
    reason: str = ""  # why the layer stays dense, if it does


class Selection:
    """The user's `format` and `skip` arguments, as docs/patching.md describes them."""

    def __init__(self, format: Formats, skip: Skip) -> None:
        rules = format if isinstance(format, Mapping) else {"*": target_format(format).name}
        self._rules = {key: name and target_format(name).name for key, name in rules.items()}
        self._skip = [skip] if isinstance(skip, str | re.Pattern) else list(skip or ())
        self._use_defaults = skip is None or bool(self._skip)
        for pattern in (*self._rules, *self._skip):
            if not isinstance(pattern, str | re.Pattern):
                raise TypeError(f"layers are chosen by name or pattern, not by {pattern!r}")

    def arguments(self) -> dict[str, object]:
        """The `format` and `skip` that give this selection, with each pattern as text."""
        rules = {as_text(pattern): format for pattern, format in self._rules.items()}
        skip = list(map(as_text, self._skip))
        return {
            "format": rules["*"] if list(rules) == ["*"] and rules["*"] else rules,
            "skip": skip if skip or not self._use_defaults else None,
        }

    def warn_of_unused_patterns(self, model: nn.Module, layers: list[str]) -> None:
        names = [name for name, _ in model.named_modules(remove_duplicate=False)]
        wanted = {pattern for pattern, format in self._rules.items() if format and layers}
        for pattern in (*self._rules, *self._skip):
            if not any(matches(pattern, name) for name in names):
                warnings.warn(f"fp4kit: {pattern!r} matches no module of this model", stacklevel=4)
            elif pattern in wanted and not any(matches(pattern, name) for name in layers):
                warnings.warn(
                    f"fp4kit: {pattern!r} matches no module that it can quantize", stacklevel=4
                )

    def warn_of_missed_experts(self, experts: list[str]) -> None:
        """A name such as "down_proj" may match a shared expert's, and so seem to have worked."""
        for pattern in (*self._rules, *self._skip):
            missed = (
                name
                for name in experts
                if not matches(pattern, name)
                and any(matches(pattern, f"{name}.{part}") for part in _EXPERT_PARTS)
            )
            if name := next(missed, None):
                warnings.warn(
                    f"fp4kit: {pattern!r} does not reach routed experts such as {name}. Their "
                    "projections go together: name the whole module",
                    stacklevel=4,
                )

    def choose(self, model: nn.Module, name: str) -> FormatChoice:
        for pattern in self._skip:
            if matches(pattern, name):
                return FormatChoice(
                    None, f"matches {getattr(pattern, 'pattern', pattern)!r} in skip"
                )
        found = (key for key in self._rules if matches(key, name))
        key = name if name in self._rules else next(found, None)
        if key is None or self._rules[key] is None:
            return FormatChoice(None, "the mapping gives it no format")
        role = _default_skip(model, name) if self._use_defaults else None
        return (
            FormatChoice(None, role)
            if role and not _asks_for(key, name)
            else FormatChoice(self._rules[key])
        )


def _asks_for(key: Pattern, name: str) -> bool:
    """Whether a mapping's key names a default skip itself, rather than sweeping it up."""
    if not isinstance(key, str) or not _is_plain_name(key):
        return False
    return key == name or key.rpartition(".")[2] == "gate" or _role_by_name(key) is not None


def _role_by_name(name: str) -> str | None:
    roles = _DEFAULT_SKIPS.items()
    return next((role for role, names in roles if any(matches(n, name) for n in names)), None)


def _default_skip(model: nn.Module, name: str) -> str | None:
    parent, _, last = name.rpartition(".")
    if last == "gate" and hasattr(model.get_submodule(parent), "experts"):
        return "a router"
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    return "the output head" if model.get_submodule(name) is head else _role_by_name(name)


Choice = FormatChoice  # its name in 0.2.0
