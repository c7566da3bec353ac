"""The reports of `qtool inspect` as text. Names are never wrapped, so they can be copied into flags."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

from qtool.cli.output import printable, runtimes_in_words

if TYPE_CHECKING:
    from qtool.reports.results.inspect import (
        Forecast,
        GraphEntry,
        ModelReport,
        OperatorEntry,
        SignatureEntry,
        TensorEntry,
        TensorReport,
    )

Facts = dict[str, str | list[str]]


def _width() -> int:
    return max(shutil.get_terminal_size().columns, 40)


def _heading(text: str) -> str:
    return "\n" + click.style(text, bold=True)


def _aligned(rows: Sequence[Sequence[str]], right: Sequence[int] = (0,)) -> list[str]:
    """Columns as wide as their cells, except that one outsize cell does not widen all of its column."""
    widths = [max((len(cell) for cell in column if len(cell) <= 32), default=0) for column in zip(*rows, strict=True)]
    filled = [index for index, column in enumerate(zip(*rows, strict=True)) if any(column)]
    pattern = "  ".join(f"{{{i}:{'>' if i in right else '<'}{widths[i] or 1}}}" for i in filled)
    return ["  " + pattern.format(*row).rstrip() for row in rows]


def _facts(facts: Facts) -> Iterator[str]:
    """Labelled lines. A list wraps between its items, and text between its words."""
    for label, value in facts.items():
        words = value.split() if isinstance(value, str) else [f"{item}," for item in value[:-1]] + value[-1:]
        line = f"  {label:<12}"
        for number, word in enumerate(map(printable, words)):
            if number and len(line) + len(word) >= _width():
                yield line
                line = " " * 14
            line += f" {word}"
        if words:
            yield line


def _shape(tensor: TensorEntry) -> str:
    return f"[{','.join(map(str, tensor['shape']))}]"


def _span(ends: Sequence[float | None], digits: int) -> str:
    texts = ["not finite" if end is None else str(end) if isinstance(end, int) else f"{end:.{digits}g}" for end in ends]
    return "..".join(dict.fromkeys(texts))


def _parameters(tensor: TensorEntry) -> str:
    if not (parameters := tensor["quantization"]):
        return f"range {_span(tensor['recorded_range'], 4)}" if tensor["recorded_range"] else ""
    text = f"scale {_span(parameters['scale_range'], 6 if len(parameters['scale']) == 1 else 3)}"
    text += f" zp {_span(parameters['zero_point_range'], 0)}"
    if parameters["block_size"]:
        return f"{text} blocks of {parameters['block_size']}"
    return text if parameters["axis"] is None else f"{text} axis {parameters['axis']}"


def show_model(report: ModelReport) -> None:
    graphs = report["graphs"]
    operators, tensors = (sum(len(graph[key]) for graph in graphs) for key in ("operators", "tensors"))
    names = {"tflite": "TFLite", "circle": "Circle", "litertlm": "LiteRT-LM bundle", "task": "MediaPipe bundle"}
    facts: Facts = {
        "Model": f"{names[report['format']]}, {report['bytes']:,} bytes, {operators:,} operators, {tensors:,} tensors",
        **_bundle_facts(report),
        "Runtime": runtimes_in_words(report),
        "Description": report["description"],
        "Operators": [f"{count} {kind}" for kind, count in report["operator_counts"].items()],
        "Constants": [f"{size:,} bytes of {dtype}" for dtype, size in report["constant_bytes"].items()],
        "Signatures": [s["key"] + (f" (graph {s['graph']})" if len(graphs) > 1 else "") for s in report["signatures"]],
        "Metadata": list(report["metadata"]),
        "Attachments": list(report["attachments"]),
    }
    lines = [click.style(printable(report["path"]), bold=True), *_facts(facts)]
    for number, graph in enumerate(graphs):
        if len(graphs) > 1:
            lines.append(_heading(f"Graph {number} {printable(graph['name'])}".rstrip()))
        lines += _graph(graph, [signature for signature in report["signatures"] if signature["graph"] == number])
    click.echo("\n".join(lines))


def _bundle_facts(report: ModelReport) -> Facts:
    """Everything else in the report is about the bundle's main model."""
    facts: Facts = {}
    if bundle := report.get("bundle"):
        facts["Sections"] = [f"{each['role'] or each['type']} ({each['bytes']:,} bytes)" for each in bundle["sections"]]
    if language := report.get("language"):
        facts["Language"] = "a vocabulary of {vocabulary:,}, a context of {context:,}, {caches} caches".format(
            **language
        )
    return facts


def _graph(graph: GraphEntry, signatures: list[SignatureEntry]) -> Iterator[str]:
    tensors = graph["tensors"]
    for side in ("inputs", "outputs"):
        aliases = {index: f" (signature name {name})" for s in signatures for name, index in s[side].items()}
        yield _heading(side.capitalize())
        yield from _tensors([tensors[i] | {"short_name": tensors[i]["name"] + aliases.get(i, "")} for i in graph[side]])
    yield _heading("Operators")
    yield from _aligned([_operator(op, tensors) for op in graph["operators"]])
    yield _heading("Tensors")
    yield from _tensors(tensors)


def _operator(op: OperatorEntry, tensors: list[TensorEntry]) -> tuple[str, ...]:
    inputs, outputs = (" ".join("-" if i is None else str(i) for i in op[side]) for side in ("inputs", "outputs"))
    kind = op["type"] if op["activation"] == "NONE" else f"{op['type']}+{op['activation']}"
    calls = f" (calls graph {', '.join(map(str, op['subgraphs']))})" if op["subgraphs"] else ""
    dtype = tensors[op["outputs"][0]]["dtype"] if op["outputs"] else ""
    return str(op["index"]), printable(kind), f"v{op['version']}", dtype, f"{inputs} -> {outputs}{calls}"


def _tensors(tensors: list[TensorEntry]) -> Iterator[str]:
    """A line for each if all fit; else each name has a line of its own, above the rest."""
    kinds = {"constant": "const", "variable": "var", "activation": ""}
    rows = [
        (str(t["index"]), t["dtype"], "sparse" if t["sparse"] else kinds[t["kind"]], _shape(t), _parameters(t))
        for t in tensors
    ]
    names = [printable(tensor["short_name"]) for tensor in tensors]
    lines = _aligned([(*row, name) for row, name in zip(rows, names, strict=True)])
    if max(map(len, lines), default=0) <= _width():
        yield from lines
        return
    indent = max(len(row[0]) for row in rows) + 2
    for row, name, line in zip(rows, names, _aligned(rows), strict=True):
        yield f"{row[0]:>{indent}}  {name}"
        yield click.style(" " * indent + line[indent:], dim=True)


def show_tensor(report: TensorReport) -> None:
    facts: Facts = {
        "Tensor": "" if report["graph"] is None else f"{report['index']} of graph {report['graph']}, {report['kind']}",
        "Short name": report["short_name"] * (report["short_name"] != report["name"]),
        "Type": f"{report['dtype']} {_shape(report)}" + (f", {report['bytes']:,} bytes" if report["bytes"] else ""),
        "Written by": [f"{op['index']} {op['type']}" for op in report["written_by"]],
        "Read by": [f"{op['index']} {op['type']}" for op in report["read_by"]],
        "Recorded": _span(report["recorded_range"] or (), 6),
        **_quantization_facts(report),
        **_value_facts(report),
    }
    lines = [click.style(printable(report["name"]), bold=True), *_facts(facts)]
    if report["statistics"] and (histogram := report["statistics"]["histogram"]):
        lines += [_heading("Histogram"), *_histogram(histogram["edges"], histogram["counts"])]
    if report["if_quantized"]:
        header = ("type", "scheme", "scale", "zero point", "SQNR dB", "max error")
        rows = [header, *map(_forecast, report["if_quantized"])]
        lines += [_heading("If rounded to nearest over its whole range"), *_aligned(rows, right=(3, 4, 5))]
    click.echo("\n".join(lines))


def _quantization_facts(report: TensorReport) -> Facts:
    if not (parameters := report["quantization"]):
        return {}
    detail = ""
    if parameters["block_size"]:
        detail = f", {parameters['block_size']} values a block"
    elif parameters["axis"] is not None:
        detail = f", {len(parameters['scale']):,} channels along axis {parameters['axis']}"
    codes = report["codes"]
    return {
        "Quantized": parameters["granularity"] + detail,
        "Scale": _span(parameters["scale_range"], 9),
        "Zero point": _span(parameters["zero_point_range"], 0),
        "Can hold": _span(report["representable_range"] or (), 6),
        "Codes": "{min}..{max}, {used:,} of {available:,} used".format(**codes) if codes else "",
    }


def _value_facts(report: TensorReport) -> Facts:
    if not (values := report["statistics"]):
        if report["kind"] == "constant":
            return {"Values": f"qtool does not decode {report['dtype']}"}
        return {"Values": "not in the file; `qtool calibrate` and `qtool compare` measure them on data"}
    unusual = {"zero": values["zeros"], "NaN": values["nan"], "infinite": values["infinite"]}
    facts: Facts = {"Values": [f"{values['count']:,}", *(f"{n:,} {what}" for what, n in unusual.items() if n)]}
    if values["histogram"]:
        facts["Magnitudes" if "complex" in report["dtype"] else "Range"] = _span((values["min"], values["max"]), 6)
        facts["Mean"] = f"{values['mean']:.6g}, standard deviation {values['std']:.6g}"
    return facts


def _histogram(edges: list[float], counts: list[int]) -> list[str]:
    """Any value at all shows, since a few outliers are what sets a scale."""
    whole = isinstance(edges[0], int)
    # Enough digits to tell neighbouring edges apart.
    digits = next((n for n in range(4, 17) if len({f"{edge:.{n}g}" for edge in edges}) == len(set(edges))), 17)
    rows = [
        (_span([low], digits), "to", _span([high - whole], digits), f"{count:,}")
        for low, high, count in zip(edges, edges[1:], counts, strict=False)
    ]
    lines = _aligned(rows, right=(0, 2, 3))
    room = max(min(_width(), 100) - len(lines[0]) - 2, 10)
    full, thin = "█▏" if sys.stdout.encoding.lower().startswith("utf") else "#."
    bars = [full * round(room * count / max(counts)) or thin * bool(count) for count in counts]
    return [f"{line}  {click.style(bar, fg='cyan')}" if bar else line for line, bar in zip(lines, bars, strict=True)]


def _forecast(result: Forecast) -> tuple[str, ...]:
    scheme = "symmetric" if result["symmetric"] else "asymmetric"
    scales = result["scale"]
    return (
        result["dtype"],
        scheme if result["axis"] is None else f"per-channel, axis {result['axis']}",
        _span((min(scales), max(scales)), 6 if len(scales) == 1 else 2),
        str(result["zero_point"][0]),
        f"{result['sqnr_db']:.1f}" if result["max_error"] else "exact",
        f"{result['max_error']:.3g}",
    )
