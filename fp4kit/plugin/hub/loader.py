"""Streams a checkpoint's quantized layers into a model, while transformers loads the rest.

Before transformers reads anything, the modules that are ours give way to hollow copies, which it
neither fills nor allocates. Afterwards each is built from the files, one at a time.
"""

import itertools
import math
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from tqdm import tqdm
from transformers.utils.logging import is_progress_bar_enabled

from ...checkpoints.kv_scales import KvScales
from ...checkpoints.reader import Checkpoint
from ...checkpoints.scheme import CONFIG
from ...checkpoints.store import TensorStore
from ...checkpoints.transforms import TransformRule
from ...formats import FORMATS, RUN_ROWS, get_format
from ...kernels.packing import has_kernels
from ..layers import dense_experts, hooks
from ..layers.build import is_conv1d
from ..layers.foreign_experts import adapt_experts
from ..layers.surgery import hollow_copy, replace_module, untie
from ..parallel.exchange import Exchange
from ..parallel.splitter import Splitter
from ..patch.plan import PlanStep, make_plan, obstacle
from ..patch.selection import Selection
from . import private
from .builder import Builder, Job, identify
from .heads import is_new_head, is_spare_head
from .kv_scales import keep_kv_scales
from .sizes import check_depth
from .sources import Source, check_source, expert_of, find_sources

# A hollow copy's only tensor. It lands on the module's device, and an attribute of the same name
# tells the planner of device maps how large the module will be.
BEACON = "fp4kit_beacon"


class Loader:
    def __init__(
        self,
        model: Any,
        files: list[str],
        stored: dict[str, Any] | None,
        conversions: list[Any],
        selection: Selection | None,
    ) -> None:
        is_readable = all(file.endswith(".safetensors") for file in files)
        if stored and not (files and is_readable):
            raise ValueError("fp4kit reads quantized checkpoints from safetensors files alone")
        self._model, self._store = model, TensorStore(files if is_readable else ())
        self._stored = stored
        self._checkpoint = Checkpoint(stored, self._store.headers, keep_unsupported=True)
        self._shapes = {name: each.shape for name, each in model.state_dict().items()}
        self._names = private.KeyNames(model, conversions)
        self._routes_llama4 = _route_llama4(model, self._checkpoint, selection)
        sources = find_sources(model, self._checkpoint, self._names)
        steps = {step.name: step for step in make_plan(model, selection)} if selection else {}
        found = (self._job(name, source, steps.get(name)) for name, source in sources.items())
        self.jobs = {job.name: job for job in found if job}
        self._check_transforms()
        self._group_scales(steps)
        wanted = (name for name, step in steps.items() if step.choice.format)
        self._unstreamed = [name for name in wanted if name not in self.jobs]
        self._exchanges: dict[str, Exchange] = {}
        self.untrained: set[str] = set()  # modules that transformers initializes at random

    def _job(self, name: str, source: Source, step: PlanStep | None) -> Job | None:
        module = self._model.get_submodule(name)
        is_stored_dense = source.kinds == {"dense"}
        wanted = step.choice.format if step and len(step.names) == 1 else None
        if is_stored_dense and not (source.is_foreign or self._rules_for(name, module, source)):
            is_whole = len(source.parameters) == 1 + dense_experts.is_dense_experts(module)
            if not (wanted and is_whole):
                return None
        check_source(module, source)
        parameter = f"{name}.{next(iter(source.parameters))}"
        dtype = private.planned_dtype(self._model, parameter, next(module.parameters()).dtype)
        job = Job(name, module, source, dtype, quantize_to=wanted)
        is_fp8, wants_fp4 = source.is_fp8, wanted and get_format(wanted).code_bits == 4
        if self._can_stay_packed(name, source) and not (is_fp8 and wants_fp4):
            if reason := job.block_obstacle():
                job.expand(reason)
            else:
                job.keep_packed, job.quantize_to = True, None
        # It would stand between the layer's bias and its result, where a dense layer has nothing.
        has_output_transform = any(
            rule.location == "output" for rule in self._rules_for(name, module, source)
        )
        if has_output_transform and job.format and job.format.code_bits == 8:
            job.keep_packed, job.quantize_to = False, None
        return job

    def _can_stay_packed(self, name: str, source: Source) -> bool:
        formats = [{layer.format for layer in layers} for layers in source.parameters.values()]
        widths = {format and format.code_bits for each in formats for format in each}
        is_uniform = all(len(each) == 1 for each in formats) and widths in ({4}, {8})
        if is_conv1d(self._model.get_submodule(name)) and not source.layers[0].scheme.is_row_major:
            return False
        return is_uniform and not obstacle(self._model, name) and self._has_one_global_scale(source)

    def _has_one_global_scale(self, source: Source) -> bool:
        """A linear layer can keep only one, though transformers may make it of several."""
        parts = source.parameters.get("weight", ())
        return len(parts) < 2 or len({each.read_global_scale(self._store) for each in parts}) == 1

    def _rules_for(self, name: str, module: nn.Module, source: Source) -> set[TransformRule]:
        found = set()
        for rule, layer in itertools.product(self._checkpoint.transforms.rules, source.layers):
            expert = expert_of(layer.name)
            if rule.applies_to(*identify(name, module, layer)):
                found.add(rule)
            elif expert and not layer.name.endswith(expert.part):
                usual = f"{name}.{expert.number}.{expert.part}"
                if rule.applies_to([usual, layer.name], ()):
                    raise ValueError(
                        f"transform {rule.group} targets {usual}, which may or may not mean "
                        f"{layer.name}. Name that in its targets, or in its ignore list."
                    )
        return found

    def _check_transforms(self) -> None:
        """Each run-time transform must reach linear layers that we load, and nothing else."""
        rules = {
            job.name: self._rules_for(job.name, job.module, job.source)
            for job in self.jobs.values()
            if job.keep_packed
            or isinstance(job.module, nn.Linear)
            or dense_experts.is_dense_experts(job.module)
        }
        for rule in self._checkpoint.transforms.rules:
            reached = any(rule in each for each in rules.values())
            for name, module in self._model.named_modules():
                if name not in rules and rule.applies_to(*identify(name, module, None)):
                    raise ValueError(
                        f"fp4kit cannot apply transform {rule.group} to the {rule.location} of "
                        f"{name}, a {type(module).__name__}"
                    )
            if not reached:
                raise ValueError(
                    f"transform {rule.group}'s targets, {rule.targets}, match no layer"
                )

    def _group_scales(self, steps: dict[str, PlanStep]) -> None:
        groups = defaultdict(list)
        for job in self.jobs.values():
            if job.quantize_to and job.format and job.format.has_global_scale:
                groups[steps[job.name].scale_group].append(job)
        for jobs in groups.values():
            for job in jobs:
                job.scale_group = tuple(jobs)

    def keep_shards(self, splitter: Splitter) -> None:
        """Narrows each job to this rank's part."""
        if self._unstreamed:
            raise ValueError(
                f"{_some(self._unstreamed)} cannot be quantized in a split model. That takes a "
                "weight of its own in a safetensors file, and not a tied or reshaped one. Leave it "
                "dense with skip=[...], or quantize and save the model in one process first."
            )
        if self._routes_llama4:
            raise ValueError("fp4kit cannot split Llama 4's quantized experts: use a device map")
        for job in self.jobs.values():
            format = job.format
            split = splitter.split(job.name, job.module, None if job.keeps_fp8 else format)
            job.shard, columns = split.shard, split.shard.columns
            if (
                job.keeps_fp8
                and format
                and columns.stop
                and format.misfit(columns.stop - columns.start)
            ):
                job.expand("the ranks cut their blocks")
            shares_scales = format and format.has_float_blocks
            if shares_scales and splitter.cuts_rows_inside(job.module, job.shard, RUN_ROWS):
                job.expand(f"the ranks cut their blocks off a multiple of {RUN_ROWS} rows")
            if split.exchange:
                self._exchanges[job.name] = split.exchange
            if dense_experts.is_dense_experts(job.module):
                private.keep_experts(job.module, job.shard.experts)

    def hollow_out(self) -> None:
        for job in self.jobs.values():
            hollow = hollow_copy(job.module)
            beacon = torch.empty(1, dtype=torch.uint8, device="meta")
            beacon.__dict__[BEACON] = _loaded_bytes(job)
            hollow.register_buffer(BEACON, beacon, persistent=False)
            for leaf in ("weight", "bias"):  # BERT's head ties both
                untie(self._model, f"{job.name}.{leaf}")
            replace_module(self._model, [job.name], hollow)
            if list(job.module.buffers(recurse=False)):  # such as Gemma's embed_scale
                hooks.mark_initialized(hollow, False)

    def check_placement(self, device_map: Any) -> None:
        """accelerate would write a checkpoint's bytes over a shuffled weight."""
        if not isinstance(device_map, dict):
            return
        places = {name: str(place) for name, place in device_map.items()}
        offloaded = ("disk",) if set(places.values()) <= {"cpu", "disk"} else ("disk", "cpu")
        for name in self.jobs:
            holders = (
                key for key in places if not key or f"{name}.{BEACON}.".startswith(f"{key}.")
            )
            if (place := places.get(max(holders, key=len, default=""))) in offloaded:
                raise ValueError(
                    f"the device map offloads {name} to {place}, but FP4 layers cannot be "
                    "offloaded. Free more GPU memory, or load the whole model on the CPU."
                )

    def review(self, info: Any, refuse_missing: bool) -> None:
        """Takes our tensors off transformers' list of unexpected ones; refuses what is wrong."""
        is_quantized = self._checkpoint.dialect.name != "dense"
        theirs = self._store.headers.keys() - self._own_keys()
        renamed = {key: self._names.rename(key)[0] for key in theirs}
        if renamed:
            info.unexpected_keys &= set(renamed.values())
        extra = [
            key
            for key, name in renamed.items()
            if name in info.unexpected_keys
            and not is_spare_head(self._model, name)
            and 0 not in self._store.headers[key].shape  # llmcompressor leaves empty ones
        ]
        if is_quantized and extra:
            for layer in self._checkpoint.layers:
                if layer.scheme.refusal and layer.keys["weight"] in extra:
                    layer.check_supported()
            check_depth(self._model, map(renamed.__getitem__, extra), CONFIG)
            raise ValueError(f"the model has no place for the checkpoint's {_some(extra)}")
        missing = [key for key in info.missing_keys if not is_new_head(self._model, key)]
        if missing and (is_quantized or refuse_missing):
            raise ValueError(f"the checkpoint lacks {_some(missing)}")
        random = (*info.missing_keys, *(name for name, _, _ in info.mismatched_keys))
        self.untrained = {key.rpartition(".")[0] for key in random if not key.endswith("bias")}

        # Given a quantizer, transformers 5.17 checks no shapes: it takes what the file has.
        shapes = {name: each.shape for name, each in self._model.state_dict().items()}
        if is_quantized or refuse_missing:
            shapes |= {name: found for name, found, _ in info.mismatched_keys}
            # Of a split tensor, transformers reports the shard's shape or none.
            plain = (key for key in theirs if not self._names.rename(key)[1])
            shapes |= {renamed[key]: torch.Size(self._store.headers[key].shape) for key in plain}
        for name, wanted in self._shapes.items():
            if (found := shapes.get(name, wanted)) != wanted:
                info.mismatched_keys.clear()  # or transformers raises a vaguer error over ours
                raise ValueError(
                    f"{name} has shape {list(found)}, but the model needs {list(wanted)}"
                )

    def _own_keys(self) -> set[str]:
        layers = (layer for job in self.jobs.values() for layer in job.source.layers)
        keys = {key for layer in layers for key in layer.keys.values()}
        return keys.union(self._checkpoint.transforms.keys, self._checkpoint.attention_scales)

    @torch.no_grad()
    def fill(self, method: str) -> None:
        builder = Builder(self._checkpoint, self._store, method)
        quiet = not (self.jobs and is_progress_bar_enabled())
        for job in tqdm(self.jobs.values(), "Loading FP4 layers", disable=quiet):
            device = self._model.get_buffer(f"{job.name}.{BEACON}").device
            module = builder.build(job, device)
            if module is job.module:  # transformers filled the copy's buffers
                for name, _ in list(module.named_buffers(recurse=False)):
                    setattr(module, name, self._model.get_buffer(f"{job.name}.{name}"))
            replace_module(self._model, [job.name], module)
            if exchange := self._exchanges.get(job.name):
                exchange.attach(module)
                # The whole layer's, as on transformers' split layers. peft cuts adapters from them.
                for size in {"in_features", "out_features"} & vars(job.module).keys():
                    setattr(module, size, getattr(job.module, size))
        keys = self._checkpoint.attention_scales
        found = KvScales.read(self._stored or {}, self._store, keys)
        keep_kv_scales(self._model, found, self._names)
        self._give_notices(builder.unusable_input_scales)

    def _give_notices(self, unusable_input_scales: list[str]) -> None:
        expanded = defaultdict(list)
        for job in self.jobs.values():
            for kind in () if job.format else job.source.kinds - {"dense"}:
                expanded["FP4" if kind in FORMATS else kind.upper(), job.why_expanded].append(job)
        for (kind, reason), jobs in expanded.items():
            warnings.warn(
                f"fp4kit expanded {len(jobs)} {kind} layers to {jobs[0].dtype}, because "
                f"{reason}: {_some({job.name for job in jobs})}",
                stacklevel=1,
            )
        if unusable_input_scales:
            warnings.warn(
                "fp4kit set aside input scales that are not positive and finite: "
                f"{_some(unusable_input_scales)}. With FP4 activations, their layers take each "
                "token's own scale. They are saved as weight-only.",
                stacklevel=1,
            )
        if scales := self._checkpoint.attention_scales:
            warnings.warn(
                f"fp4kit set aside {len(scales)} FP8 KV cache scales: the cache stays unquantized",
                stacklevel=1,
            )


def _route_llama4(model: Any, checkpoint: Checkpoint, selection: Selection | None) -> bool:
    """Whether that was needed. Stacks that stay dense are left to transformers' own forward."""
    if not model.config.model_type.startswith("llama4"):
        return False
    ranks = getattr(getattr(model.config, "distributed_config", None), "tp_size", None) or 1
    is_cut = any(each.needs_cutting or expert_of(each.name) for each in checkpoint.layers)
    if is_needed := is_cut or (selection is not None and ranks == 1):
        adapt_experts(model)
    return is_needed


def _loaded_bytes(job: Job) -> int:
    format, total = job.format, 0
    # Its device is not chosen yet, and on an accelerator without kernels it would expand.
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if job.keeps_fp8 and accelerator and not has_kernels(accelerator):
        format = None
    for *outer, columns in (layer.shape for layer in job.source.layers):
        row = format.row_bytes(columns) if format else columns * job.dtype.itemsize
        total += math.prod(outer) * (row + 4)
    return total


def _some(names: Any) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")
