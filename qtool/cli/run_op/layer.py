"""run-op layer."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from qtool.cli import options, output
from qtool.cli.drawing import show_facts
from qtool.cli.options import RUNTIMES, require_outputs
from qtool.cli.output import printable
from qtool.cli.run_op import files
from qtool.errors import UsageError
from qtool.model import Array
from qtool.reports.diagnostics import diagnosed
from qtool.reports.results.run_op import Agreement, CodeDifference, Expected, LayerReport

if TYPE_CHECKING:
    from qtool.analysis.layer import Replay, Step
    from qtool.data import DataOptions


@click.command("layer")
@click.argument("path", metavar="MODEL")
@click.option("--op", "wanted", required=True, metavar="NAME|INDEX", help="The layer, as qtool inspect lists it.")
@click.option("--data", multiple=True, required=True, metavar="[SIGNATURE=]DATA", help="Inputs of the whole model.")
@click.option("--runtime", type=RUNTIMES, default="litert", show_default=True, help="Whose rounding to use and check.")
@files.output_option("--accumulators", help="Write the sums that enter the output stage, bias included.")
@files.output_option("--inputs", help="Write the codes that enter the layer.")
@files.result_options
@options.data_options
@options.report_options
def command(
    path: str,
    wanted: str,
    data: tuple[str, ...],
    runtime: str,
    expect: Path | None,
    data_options: DataOptions,
    as_json: bool,
    **paths: Path | None,
) -> None:
    """Replay one layer of a quantized model, beside a real runtime.

    It takes CONV_2D, DEPTHWISE_CONV_2D, FULLY_CONNECTED and RSQRT. The exit code is 1 if the runtime's codes differ.
    """
    from qtool.analysis.layer import Replay, find_layer
    from qtool.data import open_data
    from qtool.formats import load

    targets = {"inputs": paths["inputs"], "accumulators": paths["accumulators"], "codes": paths["output"]}
    written = {field: target for field, target in targets.items() if target}
    require_outputs([(target, files.kind_of(target)) for target in written.values()], path, expect, data)
    model = load(path)
    graph, op = find_layer(model, wanted)
    if op.kind == "RSQRT" and "accumulators" in written:
        raise UsageError("RSQRT has no accumulators. --inputs writes the codes that enter it.")
    sets = [samples for samples in open_data(model, data, data_options) if model.graphs[samples.graph_index] is graph]
    if not sets:
        raise UsageError(f"{op.name!r} belongs to a signature that has no data. Give it some with SIGNATURE=DATA.")

    replay = Replay(model, graph, op, runtime)
    steps = (step for samples in sets for step in replay.steps(samples))
    agreement, kept = _follow(replay, steps, {"inputs", "accumulators", "codes"} if expect else set(written))
    expected = _check(replay, kept, expect) if expect else None
    for field, target in written.items():
        files.write_values(target, kept[field])
    report: LayerReport = {
        "schema": "run-op-layer",
        "version": 1,
        "ok": agreement["ok"] and (not expected or expected["ok"]),
        **diagnosed(),
        "operator": {"index": graph.operators.index(op), "type": op.kind, "name": op.name},
        "dtype": op.outputs[0].dtype,
        "runtime": runtime,
        "rule": replay.rule,
        "samples": sum(map(len, sets)),
        "parameters": {name: files.plain(value) for name, value in replay.parameters().items()},
        "agreement": agreement,
        "written": {field: str(target) for field, target in written.items()},
        "expect": expected,
    }
    output.finish(report, as_json, _show)


def _follow(replay: Replay, steps: Iterable[Step], fields: set[str]) -> tuple[Agreement, dict[str, Array]]:
    """How the runtime agrees, and the wanted fields of all samples, joined along the batch axis."""
    kept: dict[str, list[Array]] = {field: [] for field in fields}
    count = differences = largest = 0
    first: list[CodeDifference] = []
    matching: list[str] | None = None
    for sample, step in enumerate(steps):
        for field, arrays in kept.items():
            arrays.append(np.atleast_1d(getattr(step, field)))
        gaps = np.abs(step.codes.astype(np.int32) - step.runtime_codes)
        count, differences = count + gaps.size, differences + int(np.count_nonzero(gaps))
        largest = max(largest, int(gaps.max(initial=0)))
        for index in np.argwhere(gaps)[: files.DIFFERENCES_SHOWN - len(first)].tolist():
            actual, computed = int(step.runtime_codes[*index]), int(step.codes[*index])
            first.append({"sample": sample, "index": index, "runtime": actual, "computed": computed})
        if gaps.any() and matching != []:
            by_rule = replay.codes_by_rule(step.inputs, step.accumulators)
            matching = [
                rule for rule in matching or by_rule if np.array_equal(by_rule.get(rule, ()), step.runtime_codes)
            ]
    agreement: Agreement = {
        "ok": not differences,
        "count": count,
        "differences": differences,
        "largest_difference": largest,
        "first": first,
        "matching": matching or [],
    }
    return agreement, {f: _joined(a) for f, a in kept.items()}


def _joined(arrays: list[Array]) -> Array:
    """Samples of varying length become rows of channels."""
    if len({array.shape[1:] for array in arrays}) > 1:
        arrays = [array.reshape(-1, array.shape[-1]) for array in arrays]
    return np.concatenate(arrays) if len({array.shape[1:] for array in arrays}) == 1 else np.concatenate(arrays, None)


def _check(replay: Replay, kept: dict[str, Array], expect: Path) -> Expected:
    def others() -> dict[str, files.Variant]:
        by_rule = replay.codes_by_rule(kept["inputs"], kept["accumulators"])
        return {rule: files.Variant(codes) for rule, codes in by_rule.items()}

    return files.check_expected(expect, files.Variant(kept["codes"]), others)


def _show(report: LayerReport) -> None:
    def brief(value: Any) -> str:
        values = value if isinstance(value, list) else [value]
        return textwrap.shorten(", ".join(map(files.cell, values)), 60, placeholder=f" ... ({len(values):,} in all)")

    op, agreement = report["operator"], report["agreement"]
    facts = {
        "operator": f"{op['index']}, {report['dtype']} {op['type']}",
        "name": printable(op["name"]),
        "rule": f"{report['rule']}, for {report['runtime']}",
    }
    show_facts(output.console(), facts | {name.replace("_", " "): brief(v) for name, v in report["parameters"].items()})
    scope = f"{agreement['count']:,} codes of {report['samples']:,} sample{'s' * (report['samples'] != 1)}"
    if agreement["ok"]:
        click.secho(f"\n{report['runtime']} agrees on all {scope}.", fg="green")
    else:
        gap = f"by at most {agreement['largest_difference']}"
        click.secho(f"\n{report['runtime']} differs in {agreement['differences']:,} of {scope}, {gap}.", fg="red")
        for entry in agreement["first"]:
            click.echo("  sample {sample} at {index}: runtime {runtime}, computed {computed}".format_map(entry))
        if agreement["matching"]:
            click.echo(f"Where they differ, the runtime matches: {', '.join(agreement['matching'])}.")
    for field, target in report["written"].items():
        click.echo(f"Wrote the {field} to {printable(target)}.")
    if report["expect"]:
        files.show_expected(report["expect"])
