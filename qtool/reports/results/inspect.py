"""The results of `inspect`, for a model and for one tensor."""

from __future__ import annotations

from typing import NotRequired, TypedDict

from qtool.reports.results.common import Report
from qtool.targets.litert_versions import RuntimesReport


class QuantizationReport(TypedDict):
    granularity: str
    axis: int | None
    block_size: int | None
    scale: list[float]
    zero_point: list[int]
    scale_range: list[float]
    zero_point_range: list[int]


class TensorEntry(TypedDict):
    index: int
    name: str
    short_name: str
    dtype: str
    shape: list[int]
    kind: str
    bytes: int
    sparse: bool
    recorded_range: list[float | None] | None
    quantization: QuantizationReport | None


class OperatorEntry(TypedDict):
    index: int
    type: str
    version: int
    activation: str
    inputs: list[int | None]
    outputs: list[int]
    subgraphs: list[int]


class GraphEntry(TypedDict):
    name: str
    inputs: list[int]
    outputs: list[int]
    operators: list[OperatorEntry]
    tensors: list[TensorEntry]


class SignatureEntry(TypedDict):
    key: str
    graph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class SectionEntry(TypedDict):
    type: str
    role: str | None
    bytes: int
    constant_bytes: dict[str, int] | None


class BundleEntry(TypedDict):
    version: str
    sections: list[SectionEntry]


class ModelReport(Report, RuntimesReport):
    path: str
    format: str
    bytes: int
    description: str
    metadata: dict[str, int]
    attachments: dict[str, int]
    operator_counts: dict[str, int]
    constant_bytes: dict[str, int]
    signatures: list[SignatureEntry]
    graphs: list[GraphEntry]
    bundle: NotRequired[BundleEntry]
    language: NotRequired[dict[str, int] | None]


class Histogram(TypedDict):
    edges: list[float]
    counts: list[int]


class Distribution(TypedDict):
    mean: float | None
    std: float | None
    histogram: Histogram | None


class ValueSummary(Distribution):
    count: int
    zeros: int
    nan: int
    infinite: int
    min: float | None
    max: float | None


class RoundingError(TypedDict):
    sqnr_db: float
    max_error: float


class Forecast(RoundingError):
    dtype: str
    symmetric: bool
    granularity: str
    axis: int | None
    scale: list[float]
    zero_point: list[int]


class OperatorReference(TypedDict):
    index: int
    type: str


class TensorReport(Report, TensorEntry):
    path: str
    graph: int | None
    representable_range: list[float | None] | None
    statistics: ValueSummary | None
    codes: dict[str, int] | None
    written_by: list[OperatorReference]
    read_by: list[OperatorReference]
    if_quantized: list[Forecast]
