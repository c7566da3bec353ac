"""The reports of `qtool inspect`: a whole model, one of its tensors, or an array file."""

from __future__ import annotations

import math
import os
from collections import Counter
from typing import Any

from qtool.analysis import statistics
from qtool.analysis.statistics import Pieces
from qtool.errors import UsageError
from qtool.model import Array, Graph, Model, Operator, Tensor
from qtool.model.dtypes import BITS, code_range
from qtool.model.names import short_names
from qtool.reports.diagnostics import coded, diagnosed
from qtool.reports.results.inspect import (
    GraphEntry,
    ModelReport,
    OperatorEntry,
    QuantizationReport,
    TensorEntry,
    TensorReport,
)
from qtool.targets.litert_versions import runtimes_report


def describe_model(model: Model) -> ModelReport:
    """Reads no weights, so its time does not depend on their size."""
    constant_bytes: Counter[str] = Counter()
    for data, dtype in {tensor.data: tensor.dtype for tensor in model.tensors()}.items():
        constant_bytes[dtype] += data.nbytes if data else 0
    indices = {tensor: index for graph in model.graphs for index, tensor in enumerate(graph.tensors)}
    runtimes, names = runtimes_report(model), short_names(model)
    return {
        "schema": "inspect",
        "version": 1,
        "ok": True,
        "warnings": [],
        "diagnostics": [],
        "path": model.path,
        "format": model.format,
        "bytes": os.path.getsize(model.path),
        "oldest_runtime": runtimes["oldest_runtime"],
        "faulty_runtimes": runtimes["faulty_runtimes"],
        "description": model.description,
        "metadata": {name: len(content) for name, content in model.metadata.items()},
        "attachments": {name: len(content) for name, content in model.attachments.items()},
        "operator_counts": dict(Counter(op.label for op in model.operators()).most_common()),
        "constant_bytes": dict((+constant_bytes).most_common()),
        "signatures": [
            {
                "key": signature.key,
                "graph": model.graphs.index(signature.graph),
                "inputs": {name: indices[tensor] for name, tensor in signature.inputs.items()},
                "outputs": {name: indices[tensor] for name, tensor in signature.outputs.items()},
            }
            for signature in model.signatures
        ],
        "graphs": [_graph(model, graph, indices, names) for graph in model.graphs],
    }


def _graph(model: Model, graph: Graph, indices: dict[Tensor, int], names: dict[Tensor, str]) -> GraphEntry:
    def operator(index: int, op: Operator) -> OperatorEntry:
        return {
            "index": index,
            "type": op.label,
            "version": op.version,
            "activation": op.activation,
            "inputs": [indices[tensor] if tensor else None for tensor in op.inputs],
            "outputs": [indices[tensor] for tensor in op.outputs],
            "subgraphs": [model.graphs.index(callee) for callee in op.subgraphs.values()],
        }

    return {
        "name": graph.name,
        "inputs": [indices[tensor] for tensor in graph.inputs],
        "outputs": [indices[tensor] for tensor in graph.outputs],
        "operators": [operator(index, op) for index, op in enumerate(graph.operators)],
        "tensors": [_tensor(index, tensor, names[tensor]) for index, tensor in enumerate(graph.tensors)],
    }


def _tensor(index: int, tensor: Tensor, short_name: str) -> TensorEntry:
    recorded = tensor.recorded_range
    return {
        "index": index,
        "name": tensor.name,
        "short_name": short_name,
        "dtype": tensor.dtype,
        "shape": list(tensor.declared_shape),
        "kind": "constant" if tensor.is_constant else "variable" if tensor.is_variable else "activation",
        "bytes": tensor.data.nbytes if tensor.data else 0,
        "sparse": bool(tensor.sparsity),
        "recorded_range": [_number(recorded[0].min()), _number(recorded[1].max())] if recorded else None,
        "quantization": _quantization(tensor),
    }


def _quantization(tensor: Tensor) -> QuantizationReport | None:
    """Blocks can number millions, so only their extremes are given."""
    if (parameters := tensor.quantization) is None:
        return None
    scale, zero_point, axis, block_size = parameters
    return {
        "granularity": "blockwise" if block_size else "per-channel" if parameters.per_channel else "per-tensor",
        "axis": axis if parameters.per_channel else None,
        "block_size": block_size or None,
        "scale": [] if block_size else scale.tolist(),
        "zero_point": [] if block_size else zero_point.tolist(),
        "scale_range": [float(scale.min()), float(scale.max())],
        "zero_point_range": [int(zero_point.min()), int(zero_point.max())],
    }


def _number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def find_tensor(model: Model, wanted: str, graph_index: int | None) -> tuple[int, int]:
    """Where the tensor is with that full, short or signature name, or that index: in graph 0 by default."""
    if graph_index is not None and graph_index >= len(model.graphs):
        raise UsageError(f"--graph: the graphs of {model.path} are numbered 0 to {len(model.graphs) - 1}.")
    if wanted.isdecimal() and len(wanted) < 10 and int(wanted) < len(model.graphs[graph_index or 0].tensors):
        return graph_index or 0, int(wanted)
    names = short_names(model)
    aliased = {ports.get(wanted) for s in model.signatures for ports in (s.inputs, s.outputs)}
    found = [
        (number, index)
        for number, graph in enumerate(model.graphs)
        for index, tensor in enumerate(graph.tensors)
        if graph_index in (None, number) and (wanted in (tensor.name, names[tensor]) or tensor in aliased)
    ]
    if len(found) > 1:
        choices = ", ".join(f"{index} --graph {number}" for number, index in found[:5])
        raise UsageError(f"{len(found)} tensors of {model.path} are named {wanted!r}. Give one by index: {choices}.")
    if not found:
        raise UsageError(f"{model.path} has no tensor {wanted!r}.{_suggestion(model, wanted)}")
    return found[0]


def _suggestion(model: Model, wanted: str) -> str:
    import difflib

    names = list(dict.fromkeys(short_names(model).values()))
    close = [name for name in names if wanted.lower() in name.lower()] or difflib.get_close_matches(wanted, names)
    return f" Did you mean {' or '.join(map(repr, close[:3]))}?" if close else " `qtool inspect` lists them."


def describe_tensor(model: Model, graph_index: int, index: int) -> TensorReport:
    graph = model.graphs[graph_index]
    tensor = graph.tensors[index]
    report = _tensor_report(model.path, _tensor(index, tensor, short_names(model)[tensor]))
    report |= {"graph": graph_index, "representable_range": _representable_range(tensor)}
    numbered = list(enumerate(graph.operators))
    report["written_by"] = [{"index": at, "type": op.label} for at, op in numbered if tensor in op.outputs]
    report["read_by"] = [{"index": at, "type": op.label} for at, op in numbered if tensor in op.inputs]
    if not tensor.is_constant or tensor.dtype not in BITS:
        return report
    dense = _dense(tensor)
    report["codes"] = statistics.code_usage(dense) if dense.quantization else None
    is_float = "float" in dense.dtype and not dense.quantization
    axis = _channel_axis(graph, tensor) if is_float else None
    return _with_values(report, lambda: statistics.real_pieces(dense), is_float, dense.shape, axis)


def describe_array(path: str, name: str | None) -> TensorReport:
    from qtool.data.arrays import open_array, read_array
    from qtool.data.kinds import file_kind

    pieces: Pieces
    if file_kind(path) in ("npy", "npz"):
        stored = open_array(path, name)
        shape, dtype, pieces = stored.shape, stored.dtype, stored.pieces
    else:
        values: Array = read_array(path)
        shape, dtype, pieces = values.shape, values.dtype, lambda: iter([values.reshape(-1)])
    name = name or os.path.basename(path)
    described = _tensor(0, Tensor(name, shape, dtype.name), name)
    described |= {"kind": "array", "bytes": math.prod(shape) * dtype.itemsize}
    return _with_values(_tensor_report(path, described), pieces, dtype.kind == "f", shape, None)


def _tensor_report(path: str, tensor: TensorEntry) -> TensorReport:
    return {
        "schema": "inspect-tensor",
        "version": 1,
        "ok": True,
        **diagnosed(),
        "path": path,
        **tensor,
        "graph": None,
        "representable_range": None,
        "statistics": None,
        "codes": None,
        "written_by": [],
        "read_by": [],
        "if_quantized": [],
    }


def _representable_range(tensor: Tensor) -> list[float | None] | None:
    parameters = tensor.quantization
    if parameters is None or parameters.scale.size > 1 or "int" not in tensor.dtype:
        return None
    scale, zero_point = parameters.scale.item(0), parameters.zero_point.item(0)
    return [_number(scale * (code - zero_point)) for code in code_range(tensor.dtype)]


def _with_values(
    report: TensorReport, pieces: Pieces, is_float: bool, shape: tuple[int, ...], axis: int | None
) -> TensorReport:
    report["statistics"] = summary = statistics.summarize(pieces)
    if summary["nan"] or summary["infinite"]:
        counted = f"{summary['nan']:,} NaN and {summary['infinite']:,} infinite values"
        message = f"{report['name']} holds {counted}. The figures leave them out."
        report = {**report, **diagnosed(coded("not-finite", message))}
    if is_float and summary["histogram"]:
        channels = None if axis is None else statistics.Channels.along(shape, axis)
        report["if_quantized"] = statistics.forecast(pieces, channels)
    return report


def _dense(tensor: Tensor) -> Tensor:
    from qtool.transforms.canonicalize.densify import densify

    twin = tensor.replace()
    densify(Model([Graph("", [], [], [], [twin])]))
    return twin


def _channel_axis(graph: Graph, tensor: Tensor) -> int | None:
    """The axis of the output channels, if an operator takes the tensor as its weights."""
    from qtool.operators import RECORDS

    # Stored weights may pass through an operator that only unpacks them.
    forms = [tensor]
    for op in graph.operators:
        if op.kind in ("DENSIFY", "DEQUANTIZE") and op.input(0) in forms:
            forms += op.outputs
        role = RECORDS[op.kind].weights if op.kind in RECORDS else None
        weights = op.input(role.position) if role else None
        if role and weights and weights in forms and weights.shape == tensor.shape != ():
            return role.axis(op)
    return None
