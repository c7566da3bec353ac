"""Finds what a target refuses or computes wrongly in a model, whichever tool wrote it."""

from __future__ import annotations

import os
from pathlib import Path

from qtool import formats
from qtool.analysis import second_reader
from qtool.analysis.trial import load_finding, run_trial
from qtool.errors import MissingExtraError
from qtool.formats.bundle import is_bundle
from qtool.formats.task_bundle import is_task_bundle
from qtool.model import Model
from qtool.reports.diagnostics import Diagnostic, coded, diagnosed
from qtool.reports.results.check import CheckReport, finding_report
from qtool.runtime import RunError, runtimes
from qtool.targets import file_rules, target_for
from qtool.targets.finding import Finding
from qtool.targets.litert_versions import runtimes_report
from qtool.targets.rules import EXPORT_DIFFERENTLY, EXPORT_WITHOUT, findings


def check(
    model: Model | str | os.PathLike[str], target: str | None = None, strict: bool = False, runner: str | None = None
) -> CheckReport:
    """Applies the target's rules, then tries the model on `runner`, or on the target's runtime if that is installed.

    The target is `litert` for a TFLite model and `one` for a Circle model unless given. The report is ok if no
    finding is an error; with `strict`, if there is no finding at all.
    """
    if is_bundle(model):
        from qtool.analysis.bundles import check_bundle

        runtime = target_for(target, "tflite").runtime
        return check_bundle(model, lambda file: _check_model(file, target, strict, runner, is_bundled=True), runtime)
    if is_task_bundle(model):
        from qtool.analysis.task_bundles import check_task_bundle

        return check_task_bundle(model, lambda member: _check_model(member, target, strict, runner))
    return _check_model(model, target, strict, runner)


def _check_model(
    model: Model | str | os.PathLike[str],
    target: str | None,
    strict: bool,
    runner: str | None,
    is_bundled: bool = False,
) -> CheckReport:
    device = None if runner is None else runtimes.runner(runner)
    loaded = model if isinstance(model, Model) else formats.load(model)
    path = None if isinstance(model, Model) else os.fspath(model)
    chosen = target_for(target, loaded.format)
    loaded.is_bundled |= is_bundled

    found = [
        *file_rules.findings(loaded, chosen, is_file=bool(path)),
        *(second_reader.findings(loaded, path) if path else ()),
        *(_with_quantize_first(finding, chosen.name) for finding in findings(loaded, chosen)),
    ]
    loaded_on: list[str] = []
    diagnostics: list[Diagnostic] = []
    ran_on = None
    runtime = device or (None if _errors(found) else chosen.runtime)  # it would only say less clearly what they say
    try:
        if runtime and runtime.is_litert:
            loaded_on.extend(chosen.load(loaded, path))
        elif runtime and runtime.is_gpu and is_bundled:
            runtime.require_installed()  # LiteRT-LM runs the whole
        elif runtime:
            trial = run_trial(loaded, Path(path) if path else None, chosen, runtime)
            found, diagnostics = found + trial.findings, coded("not-measured", *trial.warnings)
            loaded_on, ran_on = [runtime.title] * trial.loaded, runtime.name if trial.ran else None
    except RunError as error:
        found.append(load_finding(error))
    except MissingExtraError as error:
        diagnostics += coded("not-run", f"Only the rules were applied. {error}")
    found.sort(key=lambda finding: finding.severity != "error")
    return {
        "schema": "check",
        "version": 1,
        "ok": not (found if strict else _errors(found)),
        **diagnosed(diagnostics),
        "model": loaded.path,
        "target": chosen.name,
        "strict": strict,
        "counts": {"error": _errors(found), "warning": len(found) - _errors(found)},
        "findings": list(map(finding_report, found)),
        "loaded_on": loaded_on,
        "ran_on": ran_on,
        **(runtimes_report(None) if _errors(found) else chosen.runtimes_report(loaded)),
        "arena": chosen.arena(loaded),
    }


def _with_quantize_first(finding: Finding, target: str) -> Finding:
    """Whether `quantize` can replace an operator depends on its neighbours and its ranges, so only a try tells."""
    if finding.remedy not in (EXPORT_WITHOUT, EXPORT_DIFFERENTLY):
        return finding
    first = f"Try `qtool quantize --target {target}` on the float model, which rewrites many such operators."
    return finding._replace(remedy=f"{first} If that fails too, {finding.remedy[0].lower()}{finding.remedy[1:]}")


def _errors(found: list[Finding]) -> int:
    return sum(finding.severity == "error" for finding in found)
