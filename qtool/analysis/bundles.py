"""`inspect` and `check` for a LiteRT-LM bundle."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from qtool.analysis.inspection import describe_model
from qtool.formats.bundle import FORMAT
from qtool.formats.files import scratch_folder
from qtool.formats.output import PathLike
from qtool.reports.diagnostics import coded, diagnosed
from qtool.reports.results.check import CheckReport, finding_report, joint_report
from qtool.reports.results.inspect import BundleEntry, ModelReport, SectionEntry
from qtool.runtime import RunError
from qtool.runtime.runtimes import Runtime
from qtool.targets.finding import Finding
from qtool.workloads.language import litert_lm
from qtool.workloads.language.language_model import LanguageModel


def describe_bundle(path: PathLike) -> ModelReport:
    """The report of its main model, with the sections and what qtool makes of the ports."""
    lm = LanguageModel.of_bundle(path)
    assert lm.bundle is not None
    described = {section: describe_model(model) for section, model in lm.models.items()}
    sections: list[SectionEntry] = [
        {
            "type": section.kind,
            "role": section.role or None,
            "bytes": section.size,
            "constant_bytes": described[section]["constant_bytes"] if section in described else None,
        }
        for section in lm.bundle.sections
    ]
    bundle: BundleEntry = {"version": ".".join(map(str, lm.bundle.version)), "sections": sections}
    faults = coded("not-run", lm.fault and f"qtool cannot run this model on text: {lm.fault}.")
    main = next(iter(described.values()))
    return {**main, "format": FORMAT, "bundle": bundle, "language": _describe_decoder(lm), **diagnosed(faults)}


def _describe_decoder(lm: LanguageModel) -> dict[str, int] | None:
    if lm.fault:
        return None
    decoder = lm.decoder
    return {"vocabulary": decoder.vocabulary, "context": decoder.context, "caches": len(decoder.decode.caches)}


def check_bundle(path: PathLike, check_model: Callable[[Path], CheckReport], runtime: Runtime | None) -> CheckReport:
    """Checks each model in it as a file of its own, and then runs the whole on LiteRT-LM if that is installed."""
    lm = LanguageModel.of_bundle(path)
    reports: list[CheckReport] = []
    assert lm.bundle is not None
    with scratch_folder() as folder:
        for section in lm.models:
            file = folder / f"{len(reports)}.tflite"
            with file.open("wb") as stream:
                lm.bundle.copy_out(section, stream)
            reports.append(check_model(file))
    report = joint_report(lm.path, reports, [finding for each in reports for finding in each["findings"]])
    if not litert_lm.is_installed():
        missing = "The bundle itself was not loaded, since LiteRT-LM is missing. The extra litert-lm has it."
        return {**report, **diagnosed(report["diagnostics"] + coded("not-run", missing))}
    if report["counts"]["error"]:  # LiteRT-LM may abort on what the rules have found already
        return report
    try:
        on_gpu = bool(runtime and runtime.is_gpu and runtime.is_installed())
        litert_lm.continue_prompt(path, lm.path, on_gpu)
    except RunError as error:
        refusal = finding_report(Finding("error", None, "load", f"{error.cause}.", error.remedy, "run"))
        return joint_report(lm.path, reports, [*report["findings"], refusal])
    report["loaded_on"].append("LiteRT-LM's GPU backend" if on_gpu else "LiteRT-LM")
    return report
