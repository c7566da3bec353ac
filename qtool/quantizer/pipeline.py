"""The steps of `quantize`, in order."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from qtool import formats, kernels
from qtool.calibration.collect import Calibration, calibrate, merge_recorded_ranges
from qtool.errors import GateError
from qtool.evaluation.evaluator import Evaluator
from qtool.formats.output import atomic_output, require_writable
from qtool.model import Model, Operator
from qtool.progress import Progress, no_progress
from qtool.quantizer.documents import PathLike
from qtool.quantizer.options.recipe import checked_options, recipe_of
from qtool.quantizer.options.request import Request, make_request
from qtool.quantizer.options.rules import match_rules
from qtool.quantizer.options.settings import Settings
from qtool.quantizer.plan.planner import Plan, Planner
from qtool.quantizer.plan.precision import Decision, decide
from qtool.quantizer.prepare import is_unchanged, plain_float, prepare
from qtool.quantizer.prepared import Prepared
from qtool.quantizer.report import build_report
from qtool.quantizer.rewrite import rewrite
from qtool.quantizer.verify import verify
from qtool.runtime.subsets import (
    Subset,
    at_most,
    everything,
    feedback_of,
    hold_back,
    open_samples,
    outputs_of,
    sample_ids,
)
from qtool.transforms.cut import before_opaque_operators
from qtool.transforms.statistics import Statistics

_FOREIGN_EXTENSIONS = (".onnx", ".ort", ".pt", ".pth", ".pte", ".pb", ".h5", ".keras", ".gguf", ".safetensors")
_EVALUATED_AT_FAST = 8
_EVALUATED_FOR_A_GATE = 128


class Result(NamedTuple):
    model: Model
    report: dict[str, Any]  # what --json prints
    recipe: dict[str, Any]  # the options, with the precisions that were found by measuring as rules


class _Samples(NamedTuple):
    subsets: list[Subset]
    fitting: list[Subset]
    validation: list[Subset]


def quantize(
    model: Model | PathLike,
    calibration: Any = None,
    *,
    recipe: PathLike | Mapping[str, Any] | None = None,
    progress: Progress = no_progress,
    **options: Any,
) -> Result:
    """Quantizes a float model, which is left as it is. The options are the flags, with underscores for hyphens.

    `calibration` is a path, arrays or an iterable of samples. With `output`, the result is also saved there.
    """
    return carry_out(make_request(model, recipe, checked_options(options) | {"calibration": calibration}), progress)


def carry_out(request: Request, progress: Progress) -> Result:
    with kernels.limit_threads(request.settings.threads):
        return _carry_out(request, progress)


def _carry_out(request: Request, progress: Progress) -> Result:
    original, settings = request.model, request.settings
    if request.output:
        require_writable(request.output, *request.input_files)
    model = plain_float(original, settings)
    matches = match_rules(model, [rule for rule in settings.rules if not rule.found])
    has_data = request.calibration is not None
    sets, notes = open_samples(model, request.calibration, request.data_options) if has_data else ([], [])
    file = request.file if sets and is_unchanged(model, original) else None
    samples, calibration, warnings = _observe(model, file, everything(sets), settings, progress)
    feedback = feedback_of(sets)
    if request.ranges:
        from qtool.quantizer.ranges_file import merge_ranges

        feedback += merge_ranges(original, model, request.ranges, calibration.stats)
    elif settings.is_static and not sets:
        merge_recorded_ranges(model, calibration.stats)
    # `prepare` edits the model, and a tamed mask no longer evens out a row that is masked whole.
    reference = model.copy() if sets and _refines(settings) else model
    evaluator = (
        Evaluator(reference, samples.validation, settings.target, settings.threads, calibration.outputs)
        if sets
        else None
    )
    prepared = prepare(model, settings, calibration.stats, matches)
    if settings.strict:
        _require_all_quantized(prepared, decide(prepared))
    planner = Planner(sorted(set(feedback)))
    plan, quantized, steps = _choose(prepared, planner, samples, evaluator, progress)
    if settings.strict:  # again, since some kernels turn out not to suit the scales
        _require_all_quantized(prepared, plan.decisions)
    progress("Writing", 0, 1)
    with _destination(request.output) as path:
        with path.open("wb") as stream:
            size = formats.write(quantized, stream, settings.format)
        report = build_report(original, quantized, size, settings, plan, verify(quantized, path, settings, evaluator))
    report["output"]["path"] = request.output and str(request.output)
    report |= {"steps": steps, "samples": _count(samples)}
    if request.output and request.output.suffix.lower() in _FOREIGN_EXTENSIONS:
        notes.append(f"{request.output} is a .{settings.format} model despite its name. Give it that extension.")
    notes += [warning for each in sets for warning in each.warnings]
    report["warnings"] = [*notes, *warnings, *report["warnings"]]
    return Result(quantized, report, recipe_of(request.options, settings, plan))


def _refines(settings: Settings) -> bool:
    return settings.effort != "fast" or settings.min_sqnr is not None


def _split(subsets: list[Subset], settings: Settings) -> _Samples:
    if settings.effort == "fast":
        return _Samples(
            subsets,
            subsets,
            at_most(subsets, _EVALUATED_AT_FAST if settings.min_sqnr is None else _EVALUATED_FOR_A_GATE),
        )
    return _Samples(subsets, *hold_back(subsets))


def _observe(
    model: Model, file: Path | None, subsets: list[Subset], settings: Settings, progress: Progress
) -> tuple[_Samples, Calibration, list[str]]:
    """Runs the float model, which `file` holds if there is one."""
    samples, threads, detailed = _split(subsets, settings), settings.threads, settings.effort != "fast"
    if not subsets or not settings.is_static:
        outputs = dict(outputs_of(model, samples.validation, threads, file)) if subsets else {}
        return samples, Calibration(Statistics(), outputs, {}, {}), []
    calibration = calibrate(model, subsets, threads, detailed, sample_ids(samples.validation), progress, file)
    if not detailed:
        return samples, calibration, []

    from qtool.calibration.outliers import set_aside
    from qtool.quantizer.margins import find_margins

    runnable = before_opaque_operators(model)
    subsets, warnings = (subsets, []) if settings.keep_outliers else set_aside(runnable, subsets, calibration)
    if warnings:
        samples = _split(subsets, settings)
        calibration = calibrate(model, subsets, threads, detailed, sample_ids(samples.validation), progress, file)
    if events := find_margins(runnable, subsets, calibration):  # without them, a detector is judged on silence
        samples = _Samples(subsets, *hold_back(subsets, events))
        calibration.outputs.update(outputs_of(model, samples.validation, threads, file))
    return samples, calibration, warnings


def _require_all_quantized(prepared: Prepared, decisions: Mapping[Operator, Decision]) -> None:
    forced = [(op, decision) for op, decision in decisions.items() if decision.forced]
    if forced:
        listed = "".join(f"\n  {op.label} {op.name}: {decision.reason}" for op, decision in forced[:20])
        path, mode = prepared.model.path, prepared.settings.mode
        raise GateError(
            f"--strict: {len(forced)} of the operators in {path} cannot be {mode}.{listed}\n"
            "Leave out --strict, allow them with --keep-float, or end the model before them with --cut-at."
        )


def _choose(
    prepared: Prepared, planner: Planner, samples: _Samples, evaluator: Evaluator | None, progress: Progress
) -> tuple[Plan, Model, list[dict[str, Any]]]:
    settings = prepared.settings
    if evaluator is None or not _refines(settings):
        plan = planner.plan(prepared)
        return plan, rewrite(prepared.model, plan, settings.target, settings.format).model, []

    from qtool.quantizer.candidates import CandidateBuilder
    from qtool.quantizer.refine import refine

    second_evaluator = (
        None if settings.min_sqnr is None else evaluator.on(at_most(samples.subsets, _EVALUATED_FOR_A_GATE))
    )
    candidate, steps = refine(
        CandidateBuilder(prepared, planner, evaluator, samples.fitting, samples.subsets, progress), second_evaluator
    )
    return candidate.plan, candidate.model, steps


@contextmanager
def _destination(output: Path | None) -> Iterator[Path]:
    if output:
        with atomic_output(output) as path:
            yield path
    else:
        with tempfile.TemporaryDirectory(prefix="qtool-", ignore_cleanup_errors=True) as folder:
            yield Path(folder, "model")


def _count(samples: _Samples) -> dict[str, Any]:
    def total(subsets: Sequence[Subset]) -> int:
        return sum(len(subset.indices) for subset in subsets)

    used, judged = total(samples.subsets), total(samples.validation)
    return {"used": used, "judged": judged, "held_back": total(samples.fitting) < used}
