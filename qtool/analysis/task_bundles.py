"""`inspect` and `check` for a MediaPipe bundle."""

from __future__ import annotations

from collections.abc import Callable

from qtool.analysis.inspection import describe_model
from qtool.formats.output import PathLike
from qtool.formats.task_bundle import FORMAT, read_task_bundle
from qtool.model import Model
from qtool.reports.diagnostics import coded, diagnosed
from qtool.reports.results.check import CheckReport, FindingReport, joint_report
from qtool.reports.results.inspect import ModelReport, SectionEntry
from qtool.targets.litert_versions import joint_runtimes


def describe_task_bundle(path: PathLike) -> ModelReport:
    """The report of its first model, with a section for each member."""
    bundle, described = read_task_bundle(path), {}
    for name, model in bundle.models.items():
        model.path = bundle.path
        described[name] = describe_model(model)
    sections: list[SectionEntry] = [
        {
            "type": "model" if member.model else "file",
            "role": name,
            "bytes": member.size,
            "constant_bytes": described[name]["constant_bytes"] if member.model else None,
        }
        for name, member in bundle.members.items()
    ]
    first = next(iter(described))
    return {
        **described[first],
        "format": FORMAT,
        "bundle": {"version": "", "sections": sections},
        **joint_runtimes(described.values()),
        **diagnosed(coded("interface", f"The operators and tensors are those of {first} alone.")),
    }


def check_task_bundle(path: PathLike, check_model: Callable[[Model], CheckReport]) -> CheckReport:
    bundle = read_task_bundle(path)
    reports = {name: check_model(model) for name, model in bundle.models.items()}
    findings: list[FindingReport] = [
        {**finding, "message": f"{name}: {finding['message']}"}
        for name, report in reports.items()
        for finding in report["findings"]
    ]
    return joint_report(bundle.path, list(reports.values()), findings)
