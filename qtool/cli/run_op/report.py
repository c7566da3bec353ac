"""Turns a computed operation into files, a report and a table."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import click
import numpy as np

from qtool.cli import output
from qtool.cli.run_op.files import Variant, cell, check_expected, plain, show_expected, write_values
from qtool.cli.run_op.values import Given, inputs_read
from qtool.formats.output import require_distinct
from qtool.numerics.arrays import Array
from qtool.reports.diagnostics import coded
from qtool.reports.results.run_op import OperationReport, RuleKey

MOST_LISTED = 1 << 16  # In JSON: the whole int16 table. Beyond that there is -o.
MOST_ROWS = 256  # In a table: the whole int8 table. Of a longer one, only the first few.
FEW_ROWS = 16
WIDTH = 80


class Computation(NamedTuple):
    operation: str
    rule: tuple[RuleKey, str]  # Which option chooses it, such as "runtime", and its value.
    parameters: Mapping[str, Any]
    columns: Mapping[str, Array]  # The input and the steps, each shaped like the result.
    result_name: str
    result: Variant
    dtype: str
    variants: Callable[[], Mapping[str, Variant]] = dict  # Every rule's results, this one's too.
    side_by_side: bool = False
    after: Mapping[str, Array] = {}  # Columns that follow from the result.
    warnings: Sequence[str] = ()
    whole_table: bool = False
    filed: Variant | None = None  # What -o and --expect hold, if not just the result.


def finish(given: Given, done: Computation) -> None:
    """Compares, writes and prints. Exits with 1 if --expect differs."""
    filed = done.filed or done.result
    expected = check_expected(given.expect, filed, done.variants, done.dtype) if given.expect else None
    if given.output:
        require_distinct(given.output, *inputs_read(), *([given.expect] if given.expect else []))
        write_values(given.output, filed.values, done.dtype)
    variants = done.variants() if done.side_by_side else {}
    differing = {name: _differences(variant, done.result) for name, variant in variants.items()}
    if given.as_json:
        listed = np.arange(min(done.result.values.size, MOST_LISTED))
    else:
        listed = _rows_to_show(given, done, differing)
    report: OperationReport = {
        "schema": "run-op",
        "version": 1,
        "ok": expected["ok"] if expected else True,
        "warnings": list(done.warnings),
        "diagnostics": coded("arithmetic", *done.warnings),
        "operation": done.operation,
        "dtype": done.dtype,
        "parameters": {name.replace(" ", "_"): _plain_parameter(value) for name, value in done.parameters.items()},
        "shape": list(done.result.values.shape),
        "truncated": listed.size < done.result.values.size,
        "steps": {
            name.replace(" ", "_"): plain(array.flat[listed]) for name, array in {**done.columns, **done.after}.items()
        },
        "results": _listed(done.result, listed),
        "variants": {
            name: {"results": _listed(variant, listed), "differences": int(differing[name].sum())}
            for name, variant in variants.items()
        },
        "output": str(given.output) if given.output else None,
        "expect": expected,
    }
    report[done.rule[0]] = done.rule[1]
    output.finish(report, given.as_json, lambda report: _show(report, done, listed))


def _differences(variant: Variant, result: Variant) -> Array:
    return np.asarray((variant.differs_from(result.values) & ~result.fails) | (variant.fails != result.fails))


def _rows_to_show(given: Given, done: Computation, differing: Mapping[str, Array]) -> Array:
    count, filed = done.result.values.size, given.output or given.expect
    if count <= FEW_ROWS or (not filed and (count <= MOST_ROWS or done.whole_table)):
        return np.arange(count)
    if differing and (rows := np.flatnonzero(np.any(list(differing.values()), axis=0))).size:
        return rows[:FEW_ROWS]
    return np.arange(0 if filed else FEW_ROWS)


def _plain_parameter(value: Any) -> Any:
    return value if isinstance(value, str) else plain(np.squeeze(value))


def _listed(variant: Variant, listed: Array) -> list[Any]:
    fails = np.broadcast_to(variant.fails, variant.values.shape).flat[listed]
    return [None if failed else value for value, failed in zip(plain(variant.values.flat[listed]), fails, strict=True)]


def _show(report: OperationReport, done: Computation, listed: Array) -> None:
    count = done.result.values.size
    click.secho(
        f"{done.operation}, {done.dtype}, {done.rule[0]} {'all' if done.side_by_side else done.rule[1]}", bold=True
    )
    width = max(map(len, done.parameters), default=0)
    for name, value in zip(done.parameters, report["parameters"].values(), strict=True):
        click.echo(f"  {name:{width}}  {_brief(value, WIDTH - width - 4)}")
    if listed.size:
        click.echo()
        _print_table(_table(report, done, listed))
    notes = []
    if 0 < listed.size < count:
        notes.append(f"This shows {listed.size} of {count:,} values. -o FILE writes them all.")
    if report["variants"]:
        counts = [f"{name} in {v['differences']:,}" for name, v in report["variants"].items() if v["differences"]]
        differences = f"* differs from {done.rule[1]}: {', '.join(counts)} of {count:,} values."
        notes.append(differences if counts else "All agree on every value.")
    if notes or report["output"] or report["expect"]:
        click.echo()
    for note in notes:
        click.echo(textwrap.fill(note, WIDTH))
    if report["output"]:
        whose = f" of {done.rule[1]}" if done.side_by_side else ""
        click.echo(f"Wrote {count:,} results{whose} to {output.printable(report['output'])}.")
    if report["expect"]:
        show_expected(report["expect"])


def _table(report: OperationReport, done: Computation, listed: Array) -> dict[str, list[str]]:
    shape = done.result.values.shape
    table = {}
    if report["truncated"] or len(shape) > 1:
        table["at"] = [",".join(map(str, index)) for index in zip(*np.unravel_index(listed, shape), strict=True)]

    def steps(names: Mapping[str, Array]) -> dict[str, list[str]]:
        return {name: [cell(value) for value in report["steps"][name.replace(" ", "_")]] for name in names}

    table |= steps(done.columns)
    own = [cell(value) for value in report["results"]]
    for name, variant in report["variants"].items():
        texts = map(cell, variant["results"])
        table[f"{name} "] = [text + (" " if text == mine else "*") for text, mine in zip(texts, own, strict=True)]
    return table if report["variants"] else table | {done.result_name: own} | steps(done.after)


def _print_table(table: Mapping[str, list[str]]) -> None:
    widths = [max(map(len, [name, *texts])) for name, texts in table.items()]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= WIDTH else " "
    rows = [list(table), *zip(*table.values(), strict=True)]
    heading, *lines = (gap.join(map(str.rjust, row, widths)).rstrip() for row in rows)
    click.secho(heading, bold=True)
    click.echo("\n".join(lines))


def _brief(value: Any, width: int) -> str:
    if not isinstance(value, list):
        return output.printable(str(value))
    entries = np.array(value, object).reshape(-1)
    return textwrap.shorten(", ".join(map(str, entries[:width])), width, placeholder=f" ... ({entries.size:,} in all)")
