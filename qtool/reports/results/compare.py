"""The result of `compare`."""

from __future__ import annotations

from typing import TYPE_CHECKING, NotRequired, TypedDict

from qtool.reports.results.common import ModelIdentity, Report

if TYPE_CHECKING:
    from qtool.evaluation.latency import Latency
    from qtool.evaluation.output_error import OutputReport
    from qtool.evaluation.tasks.classify import Accuracy
    from qtool.evaluation.tasks.task import TaskReport
    from qtool.reports.verdict import Verdict


class DataSet(TypedDict):
    signature: str | None
    samples: int
    sha256: str


class ChangedSample(TypedDict):
    index: int
    name: str
    float: str
    quantized: str
    pictures: NotRequired[list[str]]
    captions: NotRequired[list[str]]


class TraceReport(TypedDict):
    signature: str | None
    matching: str
    kernels: str
    samples: int


class TensorError(TypedDict):
    signature: str | None
    name: str
    short_name: str
    quantized_name: str
    operator: str
    dtype: str
    sqnr_db: float
    own_sqnr_db: float
    effect_db: float
    clipped_percent: float | None
    codes_used_percent: float | None
    range: list[float]
    clip_range: list[float] | None


class Histograms(TypedDict):
    range: list[float]
    float: list[int]
    quantized: list[int]


class ChannelRanges(TypedDict):
    count: int
    low: list[float]
    high: list[float]


class Distributions(TypedDict):
    histogram: Histograms
    channels: ChannelRanges


class Suspect(Distributions):
    signature: str | None
    name: str
    short_name: str
    operator: str
    effect_db: float
    tensor: int
    cause: str
    explanation: str
    flags: list[str]


class Gate(TypedDict):
    name: str
    ok: bool
    value: float
    limit: float
    message: str


class TextReport(TypedDict):
    judged_tokens: int
    tokens_per_second: dict[str, float]
    continuations: list[dict[str, str]]
    unmeasured_sections: list[str]


class Findings(TypedDict):
    verdict: Verdict
    data: list[DataSet]
    labels_sha256: str | None
    samples: int
    simulated: bool
    sqnr_db: float
    outputs: list[OutputReport]
    accuracy: Accuracy | None
    metric: float | None
    task: TaskReport | None
    latency: Latency
    changed: list[ChangedSample]
    traces: list[TraceReport]
    tensors: list[TensorError]
    blame: list[Suspect]
    language: NotRequired[TextReport]


class CompareReport(Report, Findings):
    qtool: str
    models: dict[str, ModelIdentity]  # float and quantized
    settings: dict[str, object]  # the flags, by their names in Python
    gates: list[Gate]
