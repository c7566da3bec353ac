"""The results of `run-op`."""

from __future__ import annotations

from typing import Literal, NotRequired, TypedDict

from qtool.reports.results.common import Report

Value = int | float | str | None  # text for what is not finite, and None where the runtime fails


class Difference(TypedDict):
    index: list[int]
    expected: Value
    computed: Value


class Expected(TypedDict):
    file: str
    ok: bool
    count: int
    result_count: int
    differences: int | None
    largest_difference: Value
    first: list[Difference]
    matching: list[str]


class VariantReport(TypedDict):
    results: list[Value]
    differences: int


RuleKey = Literal["runtime", "rounding", "scheme", "stage", "source"]


class OperationReport(Report):
    operation: str
    runtime: NotRequired[str]
    rounding: NotRequired[str]
    scheme: NotRequired[str]
    stage: NotRequired[str]
    source: NotRequired[str]
    dtype: str
    parameters: dict[str, object]
    shape: list[int]
    truncated: bool
    steps: dict[str, list[Value]]
    results: list[Value]
    variants: dict[str, VariantReport]
    output: str | None
    expect: Expected | None


class CodeDifference(TypedDict):
    sample: int
    index: list[int]
    runtime: int
    computed: int


class Agreement(TypedDict):
    ok: bool
    count: int
    differences: int
    largest_difference: int
    first: list[CodeDifference]
    matching: list[str]


class LayerEntry(TypedDict):
    index: int
    type: str
    name: str


class LayerReport(Report):
    operator: LayerEntry
    dtype: str
    runtime: str
    rule: str
    samples: int
    parameters: dict[str, object]
    agreement: Agreement
    written: dict[str, str]
    expect: Expected | None
