"""One run of the offline quantizer: check what it can, solve each part, write the result."""

import contextlib
import functools
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .. import kernels
from .._version import __version__
from ..checkpoints import gpt_oss
from ..kernels.cpu.widening import widened_products
from ..plugin.hub.export import Exporter
from ..plugin.layers.dense_experts import is_dense_experts
from ..plugin.layers.surgery import naming, untie
from ..plugin.patch.plan import PlanStep, dense_matrices, make_plan
from ..plugin.patch.selection import Selection
from .calibration import Calibration
from .data import Data
from .origin import LoadedOrigin, Origin
from .recipe import Recipe
from .report import QuantizationReport
from .result.card import Card
from .result.command import data_arguments, recipe_arguments, spell
from .result.companions import Companions
from .result.divergence import measure_kl
from .result.in_place import install, uninterrupted
from .result.output import write_model
from .result.solved import Solved, by_part
from .rotation import FusedRotation
from .scoring import predicts_text
from .shelf import Shelf
from .solution import Solution
from .solver import Solver, find_parts
from .source import DenseModel
from .workspace import Workspace, check_destination, scratch_space, working_towards


class Quantization:
    def __init__(
        self,
        origin: Origin,
        recipe: Recipe,
        selection: Selection,
        dtype: str | torch.dtype,
        device: torch.device,
    ) -> None:
        self._origin, self._recipe, self._device = origin, recipe, device
        self._dense = DenseModel(origin, dtype)
        self._model = self._dense.skeleton
        self._calibration: Calibration | None = None
        self._load_tokenizer = functools.cache(origin.load_tokenizer)
        self._arguments = selection.arguments() | recipe_arguments(recipe, dtype, device)
        plan = make_plan(self._model, selection)
        self._steps = [step for step in plan if step.choice.format]
        self._skipped = {step.name: step.choice.reason for step in plan if not step.choice.format}
        if not self._steps and recipe.rotate != "fused":
            reasons = "; ".join(sorted(set(self._skipped.values()))) or "it has no linear layers"
            raise ValueError(f"nothing in this model is left to quantize: {reasons}")
        self._check_layers()
        self._check_calibration_has_a_use()
        _warn_of_unmergeable(plan)
        self._rotation = None
        if recipe.rotate == "fused":
            self._rotation = FusedRotation(self._dense, recipe.seed, device)

    @property
    def gains_from_own_text(self) -> bool:
        return predicts_text(self._model) and not self._is_all_fp8

    @property
    def _is_all_fp8(self) -> bool:
        return bool(self._steps) and all(step.spec.code_bits == 8 for step in self._steps)

    def _module(self, name: str) -> torch.nn.Module:
        return self._model.get_submodule(name)

    def _check_layers(self) -> None:
        exporter, backend = Exporter(self._model, False), kernels.backend_for(self._device)
        for step in self._steps:
            if len(step.names) > 1:
                raise ValueError(
                    f"{' and '.join(step.names)} are one layer: skip it, or use patch_model"
                )
            if not is_dense_experts(self._module(step.name)):
                exporter.stored_name(step.name, self._module(step.name))
            with naming(step.name):
                for matrix in dense_matrices(self._module(step.name)):
                    backend.check_size(*matrix.shape[-2:])

    def _check_calibration_has_a_use(self) -> None:
        if self._is_all_fp8 and self._recipe.activations:
            raise ValueError("fp4 activations need FP4 layers, and this run makes only FP8 ones")
        if self._is_all_fp8 and self._recipe.is_calibrated:
            warnings.warn(
                "fp4kit: FP8 is rounded to nearest, so without FP4 layers calibration only takes "
                "time",
                stacklevel=1,
            )

    def choose_windows(self, data: Data | None, count: int | None, length: int | None) -> None:
        self._calibration = Calibration(self._dense, self._steps, self._recipe, self._device)
        self._calibration.choose(data, self._load_tokenizer, count, length)
        self._arguments |= data_arguments(data) | {"windows": count, "window_length": length}

    def run(
        self, out: Path | None, overwrite: bool, progress: bool, scores: bool = True
    ) -> QuantizationReport:
        """Writes `out`, if there is one, and then changes a loaded model."""
        origin = self._origin
        self._arguments["measure_kl"] = scores
        companions = out and Companions(origin, bool(getattr(self._model.config, "auto_map", None)))
        self._dense.open()
        if self._rotation:
            self._rotation.install()
        for step in self._steps:
            untie(self._model, f"{step.name}.weight")
        parts = find_parts(self._model)
        with (
            contextlib.ExitStack() as to_the_end,
            widened_products(self._device, self._dense.dtype),
            working_towards(out, self._settings()) if out else scratch_space() as workspace,
        ):
            self._solve(workspace, parts, progress)
            solved = Solved(self._dense, parts, workspace, self._recipe.activations)
            report = QuantizationReport(self._description(), solved.errors(), self._skipped, [])
            if scores:
                spare = self._calibration.spare if self._calibration else None
                kl, note = measure_kl(solved, spare, self._any_tokenizer, self._device, progress)
                report = replace(report, kl=kl, kl_note=note)
            if out and companions:
                check_destination(out, origin.folders, overwrite)  # hours may have passed
                with workspace.publishing() as draft:
                    report = self._write(solved, report, draft, companions, progress)
            if isinstance(origin, LoadedOrigin):
                to_the_end.enter_context(uninterrupted())
                install(solved, origin, self._device)
        for notice in report.notices:
            warnings.warn(f"fp4kit: this checkpoint {notice}", stacklevel=3)
        return report

    @functools.cached_property
    def _any_tokenizer(self) -> Any:
        """None if there is none that loads. Only calibrating on text needs one."""
        with contextlib.suppress(Exception):  # its class may be anyone's code
            return self._load_tokenizer()

    def _description(self) -> dict[str, Any]:
        """The recipe, for the report."""
        adapter, recipe = self._origin.adapter, asdict(self._recipe)
        del recipe["is_calibrated"]
        return {
            "model": self._origin.label,
            **({"adapter": adapter.label} if adapter else {}),
            "format": " and ".join(sorted({step.spec.name for step in self._steps})),
            "calibration": self._calibration and self._calibration.description(),
            **recipe,
            "dtype": str(self._dense.dtype).removeprefix("torch."),
            "device": self._device.type,
            "fp4kit": __version__,
        }

    def _settings(self) -> object:
        """Everything that a finished layer depends on."""
        formats = {step.name: step.choice.format for step in self._steps}
        weights, config = self._dense.weights.fingerprint(), self._model.config.to_json_string()
        template = self._recipe.self_calibrate and self._load_tokenizer().chat_template
        return self._description(), weights, formats, config, template

    def _solve(self, workspace: Workspace, parts: list[str], progress: bool) -> None:
        done = next((i for i in range(len(parts)) if not workspace.holds(i)), len(parts))
        if done == len(parts):
            return
        shelf = Shelf(workspace.path(len(parts)))
        windows = self._calibration.windows(shelf, progress) if self._calibration else None
        solver = Solver(self._dense, self._recipe, windows, self._device, shelf, progress)
        for index in tqdm(range(done), "Resuming", unit="layer", disable=not (progress and done)):
            solver.replay(parts[index], Solution.load(workspace.path(index), self._device))
        steps = {step.name: step for step in self._steps}
        left, names = range(done, len(parts)), by_part(steps, parts)
        bar = tqdm(left, "Quantizing", len(parts), unit="layer", initial=done, disable=not progress)
        for index in bar:
            part = parts[index]
            workspace.keep(index, solver.solve(part, [steps[name] for name in names[part]]))

    def _write(
        self,
        solved: Solved,
        report: QuantizationReport,
        draft: Path,
        companions: Companions,
        progress: bool,
    ) -> QuantizationReport:
        recipe, tokenizer = self._recipe, self._any_tokenizer
        is_plain = bool(self._steps) and not recipe.activations and recipe.rotate != "block"
        only_mxfp4_experts = is_plain and all(
            gpt_oss.can_hold(step.spec) and is_dense_experts(self._module(step.name))
            for step in self._steps
        )
        notices = write_model(solved, draft, only_mxfp4_experts, self._device, progress)
        companions.copy_to(draft, self._model.can_generate())
        report = replace(report, notices=notices)
        command = spell(self._origin.arguments() | self._arguments)
        Card(self._origin, companions.card, self._model, tokenizer, command, report).save(draft)
        report.save(draft)
        return report


def _warn_of_unmergeable(plan: list[PlanStep]) -> None:
    leaders: dict[str, PlanStep] = {}
    for step in plan:
        leader = leaders.setdefault(step.scale_group, step)
        if leader.choice.format != step.choice.format:
            warnings.warn(
                f"fp4kit: vLLM merges {leader.name} with {step.name}, so it will load this "
                "checkpoint only if you give them one format",
                stacklevel=1,
            )
            return
