"""The result of `check`."""

from __future__ import annotations

from typing import TypedDict

from qtool.reports.results.common import Report
from qtool.targets.finding import Finding
from qtool.targets.litert_versions import RuntimesReport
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
