"""Compares two bundles model by model."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from qtool.analysis.model_file import identity_of
from qtool.api.task_bundle.members import about, require_options_for_all, share_data, short_name
from qtool.errors import FileError, UsageError
from qtool.formats.task_bundle import TaskBundle, is_task_bundle, read_task_bundle
from qtool.reports.diagnostics import coded, diagnosed
from qtool.reports.results.compare import CompareReport, Gate
from qtool.reports.verdict import judge, worst_of

Parameters = ParamSpec("Parameters")


def also_for_bundles(compare: Callable[Parameters, CompareReport]) -> Callable[Parameters, CompareReport]:
    @functools.wraps(compare)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> CompareReport:
        given: dict[str, Any] = dict(zip(inspect.signature(compare).parameters, arguments, strict=False)) | keywords
        paths = [given.pop(name, None) for name in ("float_model", "quantized_model")]
        bundles = [read_task_bundle(path) for path in paths if is_task_bundle(path)]
        if not bundles:
            return compare(*arguments, **keywords)
        if len(bundles) == 1:
            raise UsageError(f"{bundles[0].path} is a MediaPipe bundle, so the other file must be one too.")
        return _compare_bundles(compare, bundles[0], bundles[1], given.pop("data", None), given)

    return call


def _compare_bundles(
    compare: Callable[..., CompareReport],
    original: TaskBundle,
    quantized: TaskBundle,
    data: Any,
    options: dict[str, Any],
) -> CompareReport:
    """The figures are those of the worst model, and the gates hold each."""
    require_options_for_all(original, options)
    if original.models.keys() != quantized.models.keys():
        cause = f"it holds {', '.join(quantized.models)}, and {original.path} holds {', '.join(original.models)}"
        raise FileError(quantized.path, cause, "Compare it with the bundle that it was made from.")
    reports = {
        name: compare(original.models[name], quantized.models[name], share, **options)
        for name, share in share_data(original, data, options).items()
    }
    changed = (name for name in original.models if original.members[name].checksum != quantized.members[name].checksum)
    missed = [name for name in changed if name not in reports]
    gaps = [f"{name} got no data, so it was not compared. Add --data {short_name(name)}=DATA." for name in missed]
    gates: list[Gate] = [
        {**gate, "message": f"{name}: {gate['message']}"} for name, each in reports.items() for gate in each["gates"]
    ]
    if gaps and gates:
        gates.append({"name": "evidence", "ok": False, "value": len(gaps), "limit": 0, "message": " ".join(gaps)})
    worst = min(reports, key=lambda name: reports[name]["sqnr_db"])
    figures = ", ".join(f"{name} {each['sqnr_db']:.1f} dB" for name, each in reports.items())
    diagnostics = [each for name, report in reports.items() for each in about(name, report["diagnostics"])]
    diagnostics += coded("not-measured", *gaps, f"The figures are those of {worst} alone. SQNR: {figures}.")
    return {
        **reports[worst],
        "verdict": worst_of(
            {name: each["verdict"] for name, each in reports.items()} | dict.fromkeys(missed, judge(None))
        ),
        "models": {"float": identity_of(original.path), "quantized": identity_of(quantized.path)},
        "gates": gates,
        "ok": all(gate["ok"] for gate in gates),
        **diagnosed(diagnostics),
    }
