"""The result of `explore`."""

from __future__ import annotations

from typing import TypedDict

from qtool.evaluation.latency import Latency
from qtool.evaluation.tasks.task import TaskReport
from qtool.reports.results.common import ModelIdentity, Report
from qtool.reports.verdict import Verdict


class Candidate(TypedDict):
    name: str
    mode: str
    bytes: int
    latency: Latency
    sqnr_db: float | None
    task: TaskReport | None
    operators: dict[str, int]
    flags: list[str]
    command: str
    path: str | None
    dominated: bool
    poor: bool
    verdict: Verdict


class JudgedSamples(TypedDict):
    source: str | None
    count: int


class ExploreReport(Report):
    qtool: str
    model: ModelIdentity
    target: str
    samples: JudgedSamples
    candidates: list[Candidate]
    recommended: str
    reason: str
