"""The demands that a comparison passes or fails."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from qtool.analysis.reports.content import Report, in_decibels, significance, title_of
from qtool.errors import FileError, UsageError
from qtool.evaluation.goals import SQNR, Goal

# A file grows by a few bytes whenever a name or a version changes.
_BASELINE_GROWTH = 1.01


@dataclass(frozen=True)
class Limits:
    min_sqnr: float | None
    max_top1_drop: float | None
    max_bytes: float | None
    min_metric: float | None
    baseline_tolerance: float
    max_latency: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not math.isfinite(limit):
                raise UsageError(f"--{name.replace('_', '-')} must be a finite number, not {limit}.")


def judge(report: Report, limits: Limits, goals: Sequence[Goal], baseline: Report | None) -> list[Report]:
    relative = _relative(report, baseline, limits.baseline_tolerance) if baseline else ()
    return [*_absolute(report, limits), *_goals(report, goals), *relative]


def _goals(report: Report, goals: Sequence[Goal]) -> Iterator[Report]:
    figures = {**(report["task"]["figures"] if report["task"] else {}), SQNR: report["sqnr_db"]}
    for goal in goals:
        ok, bound = goal.margin(figures) >= 0, "minimum" if goal.figure.higher_is_better else "maximum"
        message = f"{goal.name} is {figures[goal.name]:g}; the {bound} is {goal.value:g}."
        yield _gate(f"goal-{goal.name}", figures[goal.name], goal.value, ok, message)


def _gate(name: str, value: float, limit: float, ok: bool, message: str) -> Report:
    return {"name": name, "ok": ok, "value": value, "limit": limit, "message": message}


def _at_least(name: str, value: float, limit: float, subject: str, unit: str = "") -> Report:
    return _gate(name, value, limit, value >= limit, f"{subject}; the minimum is {limit:g}{unit}.")


def _at_most(name: str, value: float, limit: float, subject: str) -> Report:
    return _gate(name, value, limit, value <= limit, f"{subject}; the maximum is {limit:,.12g}.")


def _figures(report: Report) -> dict[str, float]:
    """The SQNR of each output and of each part, by a description that is the same from run to run."""
    figures: dict[str, float] = {}
    for output in report["outputs"]:
        whole = f"Output {title_of(output)}"
        parts = [(f"Part {part['name']} of output {title_of(output)}", part) for part in output["parts"]]
        for name, entry in [(whole, output), *parts]:
            figures[name] = min(entry["sqnr_db"], figures.get(name, math.inf))
    return figures


def _drop(accuracy: Report) -> str:
    return f"Top-1 drops by {accuracy['drop']:g} points, which is {significance(accuracy)}"


def _absolute(report: Report, limits: Limits) -> Iterator[Report]:
    size, accuracy = report["models"]["quantized"]["bytes"], report["accuracy"]
    if limits.min_sqnr is not None:
        name, sqnr = min(_figures(report).items(), key=lambda item: item[1])
        yield _at_least("min-sqnr", sqnr, limits.min_sqnr, f"{name} has {sqnr:g} dB", " dB")
    if limits.max_top1_drop is not None:
        yield _at_most("max-top1-drop", accuracy["drop"], limits.max_top1_drop, _drop(accuracy))
    if limits.max_bytes is not None:
        yield _at_most("max-bytes", size, limits.max_bytes, f"The model has {size:,} bytes")
    if limits.max_latency is not None:
        ratio = report["latency"]["ratio"]
        yield _at_most("max-latency", ratio, limits.max_latency, f"It takes {ratio:g} times as long as the float model")
    if limits.min_metric is not None:
        yield _at_least("min-metric", report["metric"], limits.min_metric, f"The metric is {report['metric']:g}")


def _relative(report: Report, baseline: Report, tolerance: float) -> Iterator[Report]:
    now, before = _figures(report), _figures(baseline)
    # Each output is held to its own past, or a good one could decay unseen behind the worst.
    pairs = [(name, now[name], before[name]) for name in now if name in before]
    pairs.append(("The model", report["sqnr_db"], baseline["sqnr_db"]))
    name, sqnr, earlier = min(pairs, key=lambda pair: pair[1] - pair[2])
    subject = f"{name} has {sqnr:g} dB, against {in_decibels(earlier)} before"
    yield _at_least("baseline-sqnr", sqnr, round(earlier - tolerance, 2), subject, " dB")

    size, earlier_size = (each["models"]["quantized"]["bytes"] for each in (report, baseline))
    subject = f"The model has {size:,} bytes, against {earlier_size:,} before"
    yield _at_most("baseline-bytes", size, int(earlier_size * _BASELINE_GROWTH), subject)

    if report["accuracy"] and baseline["accuracy"]:
        drop, earlier = report["accuracy"]["drop"], baseline["accuracy"]["drop"]
        # The two drops have separate noise, so their margins add in quadrature.
        intervals = [each["accuracy"]["drop_interval"] for each in (report, baseline)]
        limit = round(earlier + math.hypot(*((high - low) / 2 for low, high in intervals)), 3)
        yield _at_most("baseline-top1", drop, limit, f"Top-1 drops by {drop:g} points, against {earlier:g} before")


def baseline_warnings(report: Report, baseline: Report) -> list[str]:
    def conditions(each: Report) -> dict[str, object]:
        return {
            "other data": [entry["sha256"] for entry in each["data"]],
            "another float model": each["models"]["float"]["sha256"],
            "another runtime": each["settings"]["runtime"],
        }

    earlier = conditions(baseline)
    warnings = [
        f"The baseline was measured with {what}, so its figures may differ for that reason alone."
        for what, value in conditions(report).items()
        if value != earlier[what]
    ]
    if bool(report["accuracy"]) != bool(baseline["accuracy"]):
        warnings.append("Only one of this run and the baseline has labels, so top-1 is not held to the baseline.")
    return warnings


def read_baseline(source: str | os.PathLike[str] | Report) -> Report:
    import jsonschema

    name = "<baseline>" if isinstance(source, dict) else source
    remedy = "Write one with: qtool compare ... --json > baseline.json"
    try:
        report: Report = source if isinstance(source, dict) else json.loads(Path(source).read_bytes())
        json.dumps(report, allow_nan=False)  # a NaN would pass the schema
        jsonschema.validate(report, json.loads(files("qtool.schemas").joinpath("compare.schema.json").read_bytes()))
    except OSError as error:
        raise FileError(name, f"cannot be read: {error.strerror}", remedy) from error
    except (ValueError, RecursionError) as error:
        raise FileError(name, f"is not JSON: {error}", remedy) from error
    except jsonschema.ValidationError as error:
        raise FileError(name, f"is not a report of qtool compare: {error.message[:100]}", remedy) from error
    return report
