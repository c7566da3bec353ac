"""qtool convert: TFLite to Circle and back, ONNX to either, or any of them to a C array."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from qtool.cli.options import converter_option, input_shape_option, report_options
from qtool.cli.output import finish, printable
from qtool.errors import FileError, UsageError
from qtool.reports.diagnostics import coded, diagnosed

if TYPE_CHECKING:
    from qtool.model import Model
    from qtool.reports.results.files import Conversion, ConvertedFile, ConvertReport


@click.command("convert")
@click.argument("model_path", metavar="MODEL")
@click.option("-o", "--output", required=True, metavar="OUT", help="A .tflite, .circle or .cc file to write.")
@converter_option
@input_shape_option
@report_options
def command(model_path: str, output: str, as_json: bool, **onnx_options: object) -> None:
    """Convert between TFLite and Circle, from ONNX, or to a C array.

    The extension of OUT picks the format. What the other format cannot hold is refused by name.
    Beside model.cc come its header, model.h, and the operators for TFLite Micro's resolver, in model_resolver.h.
    """
    from qtool.api.onnx import conversion_diagnostics, converted
    from qtool.formats import c_array, format_for, load

    is_array = Path(output).suffix.lower() in c_array.EXTENSIONS
    if not is_array and not format_for(output, ""):
        raise UsageError(f"The extension of {output!r} names no format. End it in .tflite, .circle or .cc.")
    model, unused = converted(model_path, onnx_options)
    if unused.get("input_shapes"):
        raise UsageError(
            "convert takes --input-shape only for an ONNX model. `qtool quantize` fixes the shape of others."
        )
    model = load(model) if isinstance(model, str) else model
    conversion = (_to_array if is_array else _to_model)(model, output)
    said = diagnosed(conversion_diagnostics(model) + conversion["diagnostics"])
    source = {"path": model_path, "format": "onnx" if model.conversion else model.format}
    report: ConvertReport = {"schema": "convert", "version": 1, "ok": True, "input": source, **conversion, **said}
    finish(report, as_json, _show)


def _to_model(model: Model, output: str) -> Conversion:
    from qtool.formats import format_for, write
    from qtool.formats.output import atomic_output, require_distinct

    format = format_for(output, model.format)
    require_distinct(output, model.path)
    with atomic_output(output) as temporary:
        with temporary.open("wb") as file:
            size = write(model, file, format)
        proof = _prove(temporary, model)
    written: ConvertedFile = {"path": output, "format": format, "bytes": size}
    warnings = _litert_warnings(model) if format == "tflite" else []
    return {"output": written, "files": [output], "proof": proof, **diagnosed(coded("runtime", *warnings))}


def _litert_warnings(model: Model) -> list[str]:
    """What loading does not show. One warning stands for every layer."""
    from qtool.targets.litert_versions import findings

    return list(dict.fromkeys(f"{finding.message} {finding.remedy}" for finding in findings(model)))


def _prove(path: Path, source: Model) -> str:
    """Reads the result back, and loads it on LiteRT unless it is Circle or needs the user's own kernels."""
    from qtool.formats import load
    from qtool.runtime.litert import Program

    try:
        model = load(path)
        if model.format != "tflite" or any(op.kind == "CUSTOM" for op in model.operators()):
            return "read back"
        with Program(model, path) as program:
            program.session(kernels="builtin")
    except FileError as error:
        remedy = f"Keep it as {source.format}, or convert its float original."
        raise FileError(source.path, f"the converted model would be unusable: {error.cause}", remedy) from None
    return "loaded"


def _to_array(model: Model, output: str) -> Conversion:
    from qtool.formats.c_array import save_c_array

    warnings = _device_warnings(model)  # first, so that nothing is written if the real runtime crashes on the model
    array = save_c_array(model, Path(output))
    written: ConvertedFile = {"path": output, "format": model.format, "bytes": array.size, "array": array.name}
    return {
        "output": written,
        "files": list(map(str, array.files)),
        "proof": None,
        **diagnosed(coded("runtime", *warnings)),
    }


def _device_warnings(model: Model) -> list[str]:
    from qtool.api.check import check

    if model.format == "circle":
        return ["The array holds a Circle model, for onert-micro. For TFLite Micro, convert it to .tflite first."]
    if not check(model, "tflite-micro")["ok"]:
        return ["TFLite Micro refuses this model or computes it wrongly. See why: qtool check --target tflite-micro"]
    return []


def _show(report: ConvertReport) -> None:
    from qtool.formats.schema import DIALECTS

    output = report["output"]
    what = f"{DIALECTS[output['format']].title} model of {output['bytes']:,} bytes"
    detail = f"the array {output['array']} holds a {what}" if "array" in output else f"a {what}"
    click.echo(printable(f"Wrote {', '.join(report['files'])}: {detail}."))
