"""The result of `quantize`."""

from __future__ import annotations

from typing import TYPE_CHECKING, NotRequired, TypedDict

from qtool.reports.results.common import Report
from qtool.targets.litert_versions import RuntimesReport

if TYPE_CHECKING:
    from qtool.evaluation.latency import Latency
    from qtool.evaluation.tasks.task import TaskReport
    from qtool.reports.verdict import Verdict
    from qtool.search.fitting import Step


class InputFile(TypedDict):
    path: str
    bytes: int | None


class OutputFile(TypedDict):
    path: str | None
    bytes: int
    format: str


class ShownSettings(TypedDict):
    target: str
    effort: str
    mode: str
    weights: str
    block_size: int
    granularity: str
    input_type: str
    output_type: str
    min_sqnr: float | None
    prefer: str
    cpu: str | None
    arithmetic: str


class WideOperator(TypedDict):
    name: str
    short_name: str
    type: str
    precision: str
    reason: str
    for_speed: bool


class Approximation(TypedDict):
    function: str
    formula: str
    count: int
    max_error: float


class OutputSqnr(TypedDict):
    name: str
    sqnr_db: float


class OutputRange(TypedDict):
    name: str
    low: float
    high: float
    step: float


class SampleCounts(TypedDict):
    used: int
    judged: int
    held_back: bool


class Section(TypedDict):
    role: str
    already_quantized: bool
    weights: dict[str, int]
    measured: bool


class LanguageReport(TypedDict):
    text: str | None
    fitted_tokens: int
    judged_tokens: int
    weights: dict[str, int]
    sections: list[Section]
    continuation: str | None


class QuantizeReport(Report, RuntimesReport):
    input: InputFile
    output: OutputFile
    settings: ShownSettings
    form: str
    operators: dict[str, int]
    int4_operators: list[str]
    wide_operators: list[WideOperator]
    approximations: list[Approximation]
    proof: str
    proved_on: str | None
    verdict: Verdict
    sqnr_db: float | None
    sqnr_interval: list[float] | None
    task: TaskReport | None
    outputs: list[OutputSqnr]
    output_ranges: list[OutputRange]
    latency: Latency
    steps: list[Step]
    samples: SampleCounts
    language: NotRequired[LanguageReport]
    members: NotRequired[list[MemberReport]]


class MemberReport(TypedDict):
    name: str
    kept: str | None
    report: QuantizeReport | None
