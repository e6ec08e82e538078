"""The model card: what the hub reads, how to run the model, and how it was made."""

import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData, RepoCard
from transformers.modelcard import TASK_MAPPING

from ...checkpoints.folder import REPORT
from ...checkpoints.text import read_text
from ..origin import LoadedOrigin, Origin, is_own
from ..report import QuantizationReport
from .command import Command
from .companions import CARD, LICENCE

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag", "base_model")
_PROMPT = "Why is the sky blue?"


@dataclass(frozen=True)
class Card:
    origin: Origin
    source_card: Path | None
    model: Any  # it may be on the meta device
    tokenizer: Any  # or None
    command: Command
    report: QuantizationReport

    def save(self, folder: Path) -> None:
        """The licence must be in the folder already."""
        recipe, metadata = self.report.recipe, self._metadata(folder)
        lacking = [field for field in ("base_model", "license") if field not in metadata]
        merged = f" with the adapter {recipe['adapter']}" if "adapter" in recipe else ""
        sections = [
            f"---\n{ModelCardData(**metadata).to_yaml()}\n---",
            *(f"<!-- The source gives no {field}: add it above. -->" for field in lacking),
            f"# {_plain(recipe['model'] + merged)}, quantized with fp4kit",
            *(f"**This checkpoint {_plain(notice)}.**" for notice in self.report.notices),
            "## Use",
            _block("python", self._snippet()),
            "## Error",
            _block("text", repr(self.report)),
            f"`{REPORT}` lists every layer.",
            "## Recipe",
            _block(self.command.language, self.command.text),
            _block("json", json.dumps(recipe, indent=2)),
        ]
        # A path's bytes need not be UTF-8.
        (folder / CARD).write_text("\n\n".join(sections) + "\n", "utf-8", "backslashreplace")

    def _metadata(self, folder: Path) -> dict[str, Any]:
        """A folder has no name on the hub, so its own card's base is the nearest that is known."""
        origin, fields = self.origin, _read_metadata(self.source_card)
        if name := origin.base and origin.base.hub_name:
            adapter = origin.adapter and origin.adapter.hub_name
            fields["base_model"] = [name, adapter] if adapter else name
            if not origin.adapter and not isinstance(origin, LoadedOrigin):
                fields["base_model_relation"] = "quantized"
        if "license" not in fields and (terms := min(folder.glob(LICENCE), default=None)):
            fields |= {"license": "other", "license_name": "other", "license_link": terms.name}
        if not _may_serve(self.model, fields.get("pipeline_tag")):
            fields["pipeline_tag"] = _task(self.model)
        formats = self.report.recipe["format"].split(" and ")
        return fields | {"library_name": "transformers", "tags": ["fp4kit", *filter(None, formats)]}

    def _snippet(self) -> str:
        trust = ", trust_remote_code=True" * (self.origin.trust_remote_code or is_own(self.model))
        mode = ', activations="fp4"' * bool(self.report.recipe["activations"])
        load = [
            'name = "."  # this folder, or its name on the hub',
            f'model = fp4kit.load(name, device_map="auto"{mode}{trust})',
        ]
        if self.tokenizer is None or self.model.main_input_name != "input_ids":
            return "\n".join(["import fp4kit", "", *load, "print(model)"])
        lines = ["import fp4kit", "from transformers import AutoTokenizer", "", *load]
        lines += [f"tokenizer = AutoTokenizer.from_pretrained(name{trust})", ""]
        if self.model.can_generate() and self.tokenizer.chat_template:
            lines += [
                f'chat = [{{"role": "user", "content": "{_PROMPT}"}}]',
                "inputs = tokenizer.apply_chat_template("
                'chat, add_generation_prompt=True, return_tensors="pt")',
            ]
        else:
            lines.append(f'inputs = tokenizer("{_PROMPT}", return_tensors="pt")')
        if self.model.can_generate():
            lines += [
                "output = model.generate(**inputs.to(model.device), max_new_tokens=32)",
                "print(tokenizer.decode(output[0], skip_special_tokens=True))",
            ]
        else:
            lines.append("print(model(**inputs.to(model.device))[0])")
        return "\n".join(lines)


def _read_metadata(card: Path | None) -> dict[str, Any]:
    if card is None:
        return {}
    try:
        text = read_text(card)
        fields = RepoCard(text).data.to_dict() if text.lstrip().startswith("---") else {}
    except Exception as error:  # those of YAML share no base with the others
        warnings.warn(
            f"fp4kit cannot read {card}, so the new card lacks its licence: {error}", stacklevel=1
        )
        return {}
    kept = {field: fields[field] for field in _INHERITED if _is_text(fields.get(field))}
    # Trainers write a local path there, for which the hub refuses the upload.
    bases = kept.get("base_model", [])
    names = [bases] if isinstance(bases, str) else bases
    if not all(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) for name in names):
        del kept["base_model"]
    return kept


def _is_text(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(each, str) for each in items)


def _tasks(model: Any) -> list[str]:
    table: dict[str, Any] = TASK_MAPPING
    return [task for task, classes in table.items() if type(model).__name__ in classes.values()]


def _may_serve(model: Any, task: object) -> bool:
    """The source's tag no longer holds where the model got another head."""
    if not isinstance(task, str):
        return False
    return model.can_generate() or task not in TASK_MAPPING or task in (_tasks(model) or [task])


def _task(model: Any) -> str:
    """The last that fits is the most particular. The hub has no tag for text to text."""
    tasks = _tasks(model)
    if tasks and tasks[-1] != "text2text-generation":
        return tasks[-1]
    return "text-generation" if model.can_generate() else "feature-extraction"


def _plain(text: str) -> str:
    """So that Markdown shows it as it is, on one line."""
    return re.sub(r"[\\`*_\[\]<>&#|~$!]", r"\\\g<0>", " ".join(text.split()))


def _block(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
