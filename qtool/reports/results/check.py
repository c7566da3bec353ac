"""The result of `check`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from qtool.reports.diagnostics import diagnosed
from qtool.reports.results.common import Report
from qtool.targets.finding import Finding
from qtool.targets.litert_versions import RuntimesReport, joint_runtimes
from qtool.targets.target import ArenaReport


class FindingReport(TypedDict):
    severity: str
    tensor: str | None
    rule: str
    message: str
    remedy: str
    evidence: str


class CheckReport(Report, RuntimesReport):
    model: str
    target: str
    strict: bool
    counts: dict[str, int]
    findings: list[FindingReport]
    loaded_on: list[str]
    ran_on: str | None
    arena: ArenaReport | None


def finding_report(finding: Finding) -> FindingReport:
    severity, tensor, rule, message, remedy, evidence = finding
    return FindingReport(severity=severity, tensor=tensor, rule=rule, message=message, remedy=remedy, evidence=evidence)


def joint_report(path: str, reports: Sequence[CheckReport], findings: list[FindingReport]) -> CheckReport:
    """Of a bundle, from those of its models. `findings` are theirs and its own."""
    first, errors = reports[0], sum(finding["severity"] == "error" for finding in findings)
    return {
        **first,
        "ok": not (findings if first["strict"] else errors),
        "model": path,
        "counts": {"error": errors, "warning": len(findings) - errors},
        "findings": sorted(findings, key=lambda finding: finding["severity"] != "error"),
        "loaded_on": [name for name in first["loaded_on"] if all(name in each["loaded_on"] for each in reports)],
        "ran_on": first["ran_on"] if all(each["ran_on"] for each in reports) else None,
        "arena": None,
        **joint_runtimes(reports),
        **diagnosed(diagnostic for each in reports for diagnostic in each["diagnostics"]),
    }
