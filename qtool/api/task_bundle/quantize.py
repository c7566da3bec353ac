"""Quantizes each model of a bundle, and packs the results with all else that it held."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from qtool.api.request import Request
from qtool.api.task_bundle.members import about, short_name
from qtool.errors import GateError
from qtool.formats.files import scratch_folder
from qtool.formats.task_bundle import FORMAT, TaskBundle, read_task_bundle, write_task_bundle
from qtool.model import Model
from qtool.reports.diagnostics import Diagnostic, coded, diagnosed
from qtool.reports.results.quantize import MemberReport, QuantizeReport
from qtool.reports.verdict import worst_of
from qtool.targets.litert_versions import joint_runtimes

Quantized = tuple[Model, QuantizeReport]


def quantize_bundle(
    request: Request, bundle: TaskBundle, path: Path, quantize: Callable[[Request], Quantized]
) -> Quantized:
    """Returns the model whose figures stand for the bundle: the worst of those that were measured."""
    kept = {name: reason for name, reason in request.members.items() if isinstance(reason, str)}
    results: dict[str, Quantized] = {}
    with scratch_folder() as folder:
        files = {name: folder / f"{number}.tflite" for number, name in enumerate(request.members)}
        for name, member in request.members.items():
            if isinstance(member, str):
                continue
            try:
                model, report = quantize(member._replace(output=files[name]))
            except GateError as error:
                remedy = f"--keep-float {short_name(name)} leaves that model as it is."
                raise GateError(f"In {member.model.path}:", *error.args, remedy) from None
            report["input"]["bytes"], report["output"]["path"] = bundle.members[name].size, None
            if report["samples"]["used"] or report["output"]["bytes"] < bundle.members[name].size:
                results[name] = model, report
            else:
                kept[name] = "it would not be smaller"
        if not results:
            raise GateError(f"No model in {bundle.path} would be smaller without data. Add --calibration DATA.")
        with path.open("wb") as file:
            write_task_bundle(bundle, {name: files[name] for name in results}, file)
    read_task_bundle(path)  # only what reads back gets its name
    reports = {name: report for name, (_, report) in results.items()}
    worst = min(reports, key=lambda name: (reports[name]["sqnr_db"] is None, reports[name]["sqnr_db"] or 0))
    members: list[MemberReport] = [
        {"name": name, "kept": kept.get(name), "report": reports.get(name)} for name in request.members
    ]
    every = reports.values()
    return results[worst][0], {
        **reports[worst],
        "verdict": worst_of({name: each["verdict"] for name, each in reports.items()}),
        "input": {"path": bundle.path, "bytes": os.path.getsize(bundle.path)},
        "output": {
            "path": str(request.output) if request.output else None,
            "bytes": path.stat().st_size,
            "format": FORMAT,
        },
        "operators": dict(sum((Counter(each["operators"]) for each in every), Counter[str]())),
        "int4_operators": [op for each in every for op in each["int4_operators"]],
        "wide_operators": [op for each in every for op in each["wide_operators"]],
        "approximations": [function for each in every for function in each["approximations"]],
        **joint_runtimes(every),
        "members": members,
        **diagnosed(_diagnostics(reports)),
    }


def _diagnostics(reports: dict[str, QuantizeReport]) -> list[Diagnostic]:
    found = [each for name, report in reports.items() for each in about(name, report["diagnostics"])]
    for name, report in reports.items():
        if not report["samples"]["used"]:
            found += coded(
                "not-measured",
                f"{name} got no data, so only its weights are quantized, and what that costs was not measured. "
                f"Give it what it sees in MediaPipe with --calibration {short_name(name)}=DATA.",
            )
    return found
