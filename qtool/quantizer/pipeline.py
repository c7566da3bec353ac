"""The steps of `quantize`, in order."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from qtool import formats, kernels
from qtool.errors import GateError
from qtool.formats.output import atomic_output, require_writable
from qtool.model import Model, Operator
from qtool.quantizer.calibrate import Calibration, calibrate, merge_recorded_ranges
from qtool.quantizer.documents import PathLike
from qtool.quantizer.draft import Draft, Progress, no_progress
from qtool.quantizer.judge import Judge, outputs_of
from qtool.quantizer.options.recipe import checked_options, recipe_of
from qtool.quantizer.options.request import Request, make_request
from qtool.quantizer.options.rules import match_rules
from qtool.quantizer.options.settings import Settings
from qtool.quantizer.plan.planner import Plan, Planner
from qtool.quantizer.plan.precision import Decision, decide
from qtool.quantizer.prepare import is_unchanged, plain_float, prepare
from qtool.quantizer.prove import prove
from qtool.quantizer.report import build_report
from qtool.quantizer.rewrite import rewrite
from qtool.quantizer.selection import Pick, at_most, everything, feedback_of, hold_back, open_samples, sample_ids
from qtool.transforms.cut import before_opaque_operators
from qtool.transforms.observations import Observations

_FOREIGN_EXTENSIONS = (".onnx", ".ort", ".pt", ".pth", ".pte", ".pb", ".h5", ".keras", ".gguf", ".safetensors")
_JUDGED_AT_FAST = 8
_JUDGED_FOR_A_GATE = 128


class Result(NamedTuple):
    model: Model
    report: dict[str, Any]  # what --json prints
    recipe: dict[str, Any]  # the options, with the precisions that were found by measuring as rules


class _Samples(NamedTuple):
    picks: list[Pick]
    fitting: list[Pick]
    judging: list[Pick]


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

        feedback += merge_ranges(original, model, request.ranges, calibration.seen)
    elif settings.is_static and not sets:
        merge_recorded_ranges(model, calibration.seen)
    # `prepare` edits the model, and a tamed mask no longer evens out a row that is masked whole.
    reference = model.copy() if sets and _refines(settings) else model
    judge = Judge(reference, samples.judging, settings, calibration.outputs) if sets else None
    draft = prepare(model, settings, calibration.seen, matches)
    if settings.strict:
        _require_all_quantized(draft, decide(draft))
    planner = Planner(sorted(set(feedback)))
    plan, quantized, steps = _choose(draft, planner, samples, judge, progress)
    if settings.strict:  # again, since some kernels turn out not to suit the scales
        _require_all_quantized(draft, plan.decisions)
    progress("Writing", 0, 1)
    with _destination(request.output) as path:
        with path.open("wb") as stream:
            size = formats.write(quantized, stream, settings.format)
        report = build_report(original, quantized, size, settings, plan, prove(quantized, path, settings, judge))
    report["output"]["path"] = request.output and str(request.output)
    report |= {"steps": steps, "samples": _count(samples)}
    if request.output and request.output.suffix.lower() in _FOREIGN_EXTENSIONS:
        notes.append(f"{request.output} is a .{settings.format} model despite its name. Give it that extension.")
    notes += [warning for each in sets for warning in each.warnings]
    report["warnings"] = [*notes, *warnings, *report["warnings"]]
    return Result(quantized, report, recipe_of(request.options, settings, plan))


def _refines(settings: Settings) -> bool:
    return settings.effort != "fast" or settings.min_sqnr is not None


def _split(picks: list[Pick], settings: Settings) -> _Samples:
    if settings.effort == "fast":
        return _Samples(
            picks, picks, at_most(picks, _JUDGED_AT_FAST if settings.min_sqnr is None else _JUDGED_FOR_A_GATE)
        )
    return _Samples(picks, *hold_back(picks))


def _observe(
    model: Model, file: Path | None, picks: list[Pick], settings: Settings, progress: Progress
) -> tuple[_Samples, Calibration, list[str]]:
    """Runs the float model, which `file` holds if there is one."""
    samples, threads, detailed = _split(picks, settings), settings.threads, settings.effort != "fast"
    if not picks or not settings.is_static:
        outputs = dict(outputs_of(model, samples.judging, threads, file)) if picks else {}
        return samples, Calibration(Observations(), outputs, {}, {}), []
    calibration = calibrate(model, picks, threads, detailed, sample_ids(samples.judging), progress, file)
    if not detailed:
        return samples, calibration, []

    from qtool.quantizer.outliers import set_aside
    from qtool.quantizer.refine.margins import find_margins

    runnable = before_opaque_operators(model)
    picks, warnings = (picks, []) if settings.keep_outliers else set_aside(runnable, picks, calibration)
    if warnings:
        samples = _split(picks, settings)
        calibration = calibrate(model, picks, threads, detailed, sample_ids(samples.judging), progress, file)
    if events := find_margins(runnable, picks, calibration):  # without them, a detector is judged on silence
        samples = _Samples(picks, *hold_back(picks, events))
        calibration.outputs.update(outputs_of(model, samples.judging, threads, file))
    return samples, calibration, warnings


def _require_all_quantized(draft: Draft, decisions: Mapping[Operator, Decision]) -> None:
    forced = [(op, decision) for op, decision in decisions.items() if decision.forced]
    if forced:
        listed = "".join(f"\n  {op.label} {op.name}: {decision.reason}" for op, decision in forced[:20])
        raise GateError(
            f"--strict: {len(forced)} of the operators in {draft.model.path} cannot be {draft.settings.mode}.{listed}\n"
            "Leave out --strict, allow them with --keep-float, or end the model before them with --cut-at."
        )


def _choose(
    draft: Draft, planner: Planner, samples: _Samples, judge: Judge | None, progress: Progress
) -> tuple[Plan, Model, list[dict[str, Any]]]:
    settings = draft.settings
    if judge is None or not _refines(settings):
        plan = planner.plan(draft)
        return plan, rewrite(draft.model, plan, settings.target, settings.format).model, []

    from qtool.quantizer.refine.candidates import Workshop
    from qtool.quantizer.refine.techniques import refine

    second_judge = None if settings.min_sqnr is None else judge.on(at_most(samples.picks, _JUDGED_FOR_A_GATE))
    candidate, steps = refine(Workshop(draft, planner, judge, samples.fitting, samples.picks, progress), second_judge)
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
    def total(picks: Sequence[Pick]) -> int:
        return sum(len(pick.indices) for pick in picks)

    used, judged = total(samples.picks), total(samples.judging)
    return {"used": used, "judged": judged, "held_back": total(samples.fitting) < used}
