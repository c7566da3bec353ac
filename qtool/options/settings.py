"""The user's options, checked, with the target's defaults filled in."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from qtool.errors import UsageError
from qtool.evaluation.goals import Goal, goals_from
from qtool.evaluation.tasks import start_task
from qtool.evaluation.tasks.guessing import resolve_task
from qtool.evaluation.tasks.task import TaskOptions
from qtool.formats.files import format_for, require_model_name
from qtool.model import Model
from qtool.model.origins import mark_origins
from qtool.options.efforts import EFFORTS, Effort
from qtool.options.rules import Rule, rules_from
from qtool.runtime.runtimes import Runtime, runner
from qtool.runtime.steps import usable_threads
from qtool.targets import TARGETS, target_for
from qtool.targets.costs import Costs
from qtool.targets.cpus import GENERIC, WITH_FLOAT16
from qtool.targets.float16_arithmetic import arithmetic_of
from qtool.targets.modes import STATIC
from qtool.targets.target import Target
from qtool.transforms.canonicalize.inline_composites import inline_composites
from qtool.transforms.canonicalize.trained_ranges import simulations
from qtool.transforms.cut import before_opaque_operators, cut_at


class Settings(NamedTuple):
    target: Target
    mode: str
    weights: str
    block_size: int
    granularity: str
    input_type: str
    output_type: str
    prefer: str
    keeps_layers: bool  # --mode was given, so no layer with weights leaves it for speed
    effort: Effort
    task: TaskOptions
    goals: tuple[Goal, ...]
    min_sqnr: float | None
    max_bytes: int | None
    strict: bool
    keep_outliers: bool
    allow_broken: bool
    cut_at: tuple[str, ...]
    rules: tuple[Rule, ...]
    runner: Runtime | None
    threads: int
    format: str
    input_type_given: bool = False  # the target's default may widen
    output_type_given: bool = False
    split_outputs: bool = False
    chooses_arithmetic: bool = False  # the search does

    @property
    def could_be_float16(self) -> bool:
        """Whether --mode float16 would be accepted beside the other flags' ports."""
        return "float16" in self.target.modes and self.input_type == self.output_type == "float32"

    @property
    def allows_float(self) -> bool:
        """Whether operators may stay float where that is only more accurate."""
        return not self.strict and "float32" in self.target.wider_types

    @property
    def is_static(self) -> bool:
        """Whether activations are quantized too."""
        return self.mode in STATIC

    @property
    def costs(self) -> Costs | None:
        """The target's, if precisions are to be chosen for speed."""
        return self.target.costs if self.prefer == "speed" else None

    @property
    def may_widen_layers(self) -> bool:
        """Whether layers may get float activations, though the mode is full integer."""
        return self.is_static and self.costs is not None and not self.keeps_layers


_DERIVED = {"format", "goals", "keeps_layers", "input_type_given", "output_type_given", "chooses_arithmetic"}
# By other fields.
_ABSORBED = {"goal", "logits", "ignore_output", "keep_float", "set_range", "oldest_runtime", "cpu", "arithmetic"}
OPTION_NAMES = frozenset(Settings._fields) - _DERIVED | _ABSORBED


def resolve(
    options: Mapping[str, Any], model: Model, output: Path | None, has_data: bool, has_ranges: bool
) -> Settings:
    """`options` holds only what was given, in a recipe's types. `has_ranges` covers those stored in the model."""
    file_format = _format(options.get("target"), model, output)
    target = target_for(options.get("target"), file_format)
    rules = rules_from(
        model, options.get("rules", ()), _as_list(options.get("keep_float", ())), options.get("set_range", {})
    )
    wants_integers = options.get("strict") or options.get("prefer") == "integer"
    insists = wants_integers or any(rule.precision in STATIC and not rule.found for rule in rules)
    target = target.for_runtime(options.get("oldest_runtime"), model, insists)
    mode = options.get("mode") or _default_mode(target, has_data or has_ranges)
    target = target.for_cpu(options.get("cpu"), options.get("arithmetic"))
    if target.costs and not options.keys() & {"cpu", "arithmetic"}:
        target = target.for_cpu(GENERIC, arithmetic_of(model))  # the float model may ask for float16 itself
    if options.get("max_bytes"):
        target = target.for_size()
    port_type = mode if target.integer_io and mode in STATIC else "float32"
    task = _task(options, model)
    refines = (has_data or mode not in STATIC) and not simulations(model)  # trained codes are best left alone
    settings = Settings(
        target=target,
        mode=mode,
        weights=options.get("weights", "int8"),
        block_size=options.get("block_size", 0),
        granularity=options.get("granularity", "per-tensor" if mode == "uint8" else target.granularity),
        input_type=options.get("input_type", port_type),
        output_type=options.get("output_type", port_type),
        prefer=_preference(options, target, mode),
        keeps_layers="mode" in options,
        effort=EFFORTS[options.get("effort", "normal" if refines else "fast")],
        task=task,
        goals=goals_from(options.get("goal", {}), options.get("min_sqnr"), task),
        min_sqnr=options.get("min_sqnr"),
        max_bytes=options.get("max_bytes"),
        strict=options.get("strict", False) or target.integer_only,
        keep_outliers=options.get("keep_outliers", False),
        allow_broken=options.get("allow_broken", False),
        cut_at=tuple(_as_list(options.get("cut_at", ()))),
        rules=rules,
        runner=runner(options["runner"]) if "runner" in options else None,
        threads=usable_threads(model, options.get("threads")),
        format=file_format,
        input_type_given="input_type" in options,
        output_type_given="output_type" in options,
        split_outputs=options.get("split_outputs", False),
    )
    _validate(settings, has_data, has_ranges)
    may_choose = has_data and "arithmetic" not in options and not any(rule.found for rule in rules)
    has_float16 = settings.costs is not None and settings.costs.cpu == WITH_FLOAT16
    return settings._replace(chooses_arithmetic=may_choose and has_float16 and settings.effort.refines)


def default_output(model_path: str | os.PathLike[str], settings: Settings, target_given: bool) -> Path:
    source = Path(model_path)
    weights = ".int4" if settings.weights == "int4" else ""
    target = f".{settings.target.name}" if target_given else ""
    return source.with_name(f"{source.stem}.{settings.mode}{weights}{target}.{settings.format}")


def _format(target: str | None, model: Model, output: Path | None) -> str:
    require_model_name(output or "")
    named = format_for(output or "", default="")
    if target is None:
        return named or model.format
    reader = TARGETS[target]
    if named and named not in (reader.format, *reader.also_reads, *reader.imports):
        raise UsageError(f"{reader.title} cannot read .{named} files. End {output} in .{reader.format}.")
    return named or reader.format


def _task(options: Mapping[str, Any], model: Model) -> TaskOptions:
    """Of the model as it will be written. A task that was only inferred is dropped if it cannot be measured."""
    if names := _as_list(options.get("cut_at", ())):
        original, model = model, model.copy()
        mark_origins(model)
        inline_composites(model)
        cut_at(model, names, original)
    task = resolve_task(
        TaskOptions.from_options(options), model, options.get("goal", ()), has_labels="labels" in options
    )
    try:
        start_task(task, before_opaque_operators(model).graphs[0])
    except UsageError:
        if not options.keys() & {"task", "labels", "goal"}:
            return task._replace(name=None)
    return task


def _preference(options: Mapping[str, Any], target: Target, mode: str) -> str:
    """Integer ports suggest an NPU, and no choice of operators makes int16 fast."""
    if options.get("strict") or target.costs is None:
        return "integer"
    has_integer_ports = any(options.get(name, "float32") != "float32" for name in ("input_type", "output_type"))
    return str(options.get("prefer", "integer" if has_integer_ports or mode == "int16" else "speed"))


def _default_mode(target: Target, calibrated: bool) -> str:
    mode = target.mode_with_data if calibrated else target.mode_without_data
    if mode is None:
        raise UsageError(f"--target {target.name} needs a full-integer model, so give samples with --calibration DATA.")
    return mode


def _validate(settings: Settings, has_data: bool, has_ranges: bool) -> None:
    mode = settings.mode
    if not settings.is_static:
        for flag, dtype in (("--input-type", settings.input_type), ("--output-type", settings.output_type)):
            if dtype != "float32":
                raise UsageError(f"{flag} needs a full-integer mode and --calibration DATA, not --mode {mode}.")
        if any(rule.range or rule.precision in STATIC for rule in settings.rules):
            raise UsageError(f"--mode {mode} quantizes no activations, so it takes no ranges or integer precisions.")
    settings.target.validate(
        mode, settings.weights, settings.block_size, settings.granularity, settings.input_type, settings.output_type
    )
    for rule in settings.rules:
        if rule.precision in STATIC and rule.precision not in settings.target.modes:
            raise UsageError(f"{rule.source}: {settings.target.title} cannot run {rule.precision} operators.")
    if settings.is_static and not (has_data or has_ranges):
        raise UsageError(f"--mode {mode} needs real samples. Add --calibration DATA or --ranges FILE.")
    if settings.is_static and not has_data and settings.effort.refines:
        raise UsageError(f"--effort {settings.effort.name} needs the samples themselves. Add --calibration DATA.")
    if settings.goals and not has_data:
        raise UsageError(f"{settings.goals[0]} needs samples to measure it on: add --calibration DATA.")


def _as_list(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
