"""The -o and --expect files of every run-op subcommand."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from qtool.cli.options import Command, together
from qtool.cli.output import printable
from qtool.data import read_array
from qtool.errors import FileError
from qtool.formats.c_array import c_identifier
from qtool.formats.output import C_HEADER, NUMBERS, Kind, atomic_output
from qtool.numerics.arrays import Array, contiguous
from qtool.reports.results.run_op import Expected

SUFFIXES = (".npy", ".bin", ".txt", ".h")
DIFFERENCES_SHOWN = 10


class Variant(NamedTuple):
    """One rule's results. Where `fails` is true, the runtime would stop with an error, and the value is 0."""

    values: Array
    fails: Array = np.zeros((), bool)

    def differs_from(self, other: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray((self.values != other) & ~(np.isnan(self.values) & np.isnan(other)) & ~self.fails)


def _require_suffix(ctx: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in SUFFIXES:
        raise click.BadParameter(f"{path} must end in one of {', '.join(SUFFIXES)}.")
    return path


def output_option(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, type=click.Path(path_type=Path), metavar="FILE", callback=_require_suffix, help=help)


result_options = together(
    output_option("-o", "--output", help=f"Write the results: {', '.join(SUFFIXES)}."),
    click.option(
        "--expect", type=click.Path(path_type=Path), metavar="FILE", help="Exit with 1 if these results differ."
    ),
)


def read_numbers(path: Path, raw_dtype: str) -> Array:
    """Integers or reals. `raw_dtype` is the type of a .bin file."""
    values = read_array(path, raw_dtype)
    if values.dtype.kind not in "iuf":
        raise FileError(path, f"holds {values.dtype} values", "Give integers or real numbers.")
    return values


def kind_of(path: Path) -> Kind:
    return C_HEADER if path.suffix.lower() == ".h" else NUMBERS


def write_values(path: Path, values: Array, dtype: str | None = None) -> None:
    """In the format that the extension names. `dtype` tells bfloat16 from the float32 that it is held in."""
    suffix, values = path.suffix.lower(), _as_stored(path, values, dtype)
    with atomic_output(path, kind_of(path)) as temporary, temporary.open("wb") as file:
        if suffix == ".npy":
            np.save(file, values)
        elif suffix == ".bin":
            file.write(values.astype(values.dtype.newbyteorder("<")).tobytes())
        elif suffix == ".h":
            file.write(_c_header(path.stem, values).encode())
        else:
            rows = values.reshape(-1, max(values.shape[-1], 1) if values.ndim > 1 else 1)
            file.writelines(f"{' '.join(map(str, row))}\n".encode() for row in rows)


def check_expected(
    path: Path, result: Variant, others: Callable[[], Mapping[str, Variant]] = dict, dtype: str | None = None
) -> Expected:
    """Compares the file with the results in C order. If they differ, finds which of the `others` would match."""
    result = result._replace(values=_as_stored(path, result.values, dtype))
    expected = read_numbers(path, result.values.dtype.name)
    report: Expected = {
        "file": str(path),
        "ok": False,
        "count": expected.size,
        "result_count": result.values.size,
        "differences": None,
        "largest_difference": None,
        "first": [],
        "matching": [],
    }
    if expected.size != result.values.size:
        return report
    if result.values.dtype.kind == "f":  # Text holds the nearest decimal, not the exact value.
        expected = contiguous(expected, result.values.dtype)
    expected = expected.reshape(result.values.shape)
    wrong = result.differs_from(expected)
    report |= {"ok": not wrong.any(), "differences": int(wrong.sum())}
    if wrong.any():
        gaps = np.abs(contiguous(expected[wrong], np.float64) - contiguous(result.values[wrong], np.float64))
        report["largest_difference"] = plain(gaps.max())
        report["first"] = [
            {"index": index.tolist(), "expected": plain(expected[*index]), "computed": plain(result.values[*index])}
            for index in np.argwhere(wrong)[:DIFFERENCES_SHOWN]
        ]
        report["matching"] = [
            name for name, other in others().items() if not (other.fails.any() or other.differs_from(expected).any())
        ]
    return report


def show_expected(report: Expected) -> None:
    """Prints what check_expected found."""
    name, count = printable(report["file"]), report["result_count"]
    if report["ok"]:
        click.echo(f"{name} matches: {count:,} of {count:,} values.")
    elif report["differences"] is None:
        click.echo(f"{name} differs: it has {report['count']:,} values, and the result has {count:,}.")
    else:
        gap = cell(report["largest_difference"])
        click.echo(f"{name} differs in {report['differences']:,} of {count:,} values, by at most {gap}.")
        for entry in report["first"]:
            click.echo(f"  at {entry['index']}: expected {entry['expected']}, computed {entry['computed']}")
        if report["matching"]:
            click.echo(f"The file would match: {', '.join(report['matching'])}.")


def plain(values: Any) -> Any:
    """A number or nested lists for JSON. A float32 keeps its shortest digits; infinities and NaN become text."""
    if np.ndim(values):
        return [plain(value) for value in values]
    value = np.asarray(values)[()]
    if value.dtype.kind != "f":
        return value.item()
    return float(str(np.float32(value) if value.itemsize < 4 else value)) if np.isfinite(value) else str(value)


def cell(value: object) -> str:
    """A plain value as a table shows it."""
    return "fails" if value is None else f"{value:.9g}" if isinstance(value, float) else str(value)


def _as_stored(path: Path, values: Array, dtype: str | None) -> Array:
    """Raw files and C hold a 16-bit float as its bits."""
    if path.suffix.lower() not in (".bin", ".h"):
        return values
    if dtype == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.view(np.uint16) if values.dtype == np.float16 else values


def _c_header(stem: str, values: Array) -> str:
    name = c_identifier(stem, "values")
    if values.dtype.kind == "f":
        special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
        include, c_type = "math.h", "float"
        literals = [special.get(text, f"{text}f") for text in map(str, values.flat)]
    else:
        include, c_type, literals = "stdint.h", f"{values.dtype}_t", [str(value) for value in values.flat]
    lines = "".join(f"    {', '.join(literals[start : start + 8])},\n" for start in range(0, len(literals), 8))
    return (
        f"// Written by qtool run-op. Shape {list(values.shape)}.\n#pragma once\n#include <{include}>\n\n"
        f"static const {c_type} {name}_data[{values.size}] = {{\n{lines}}};\n"
    )
