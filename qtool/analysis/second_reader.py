"""Opens a file as third-party tools do: with published bindings, whose schema may be older than the runtime's."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from qtool.model import Graph, Model
from qtool.targets.finding import Finding

_CLASSES = ("Model", "TensorType", "BuiltinOperator", "QuantizationDetails")


class _Bindings(NamedTuple):
    package: str
    model: Any
    types: Any
    operators: Any
    details: Any


def findings(model: Model, path: str) -> Iterator[Finding]:
    """`path` holds exactly this model."""
    bindings = _bindings_for(model.format)
    with open(path, "rb") as file:
        root = bindings.model.GetRootAs(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    remedy = "Nothing, unless a tool that is built on that package must read the file."
    for index, graph in enumerate(model.graphs):
        for name, feature in _unknown_to(bindings, root, index, graph):
            yield Finding(
                "warning", name, "older-reader", f"{_title(bindings)} does not know {feature}.", remedy, "run"
            )


def _bindings_for(format: str) -> _Bindings:
    if format == "circle":
        from circle_schema import circle

        return _Bindings("circle-schema", *(getattr(getattr(circle, name), name) for name in _CLASSES))
    import tflite

    return _Bindings("tflite", *(getattr(tflite, name) for name in _CLASSES))


@cache
def _title(bindings: _Bindings) -> str:
    from importlib.metadata import version

    return f"The {bindings.package} package, version {version(bindings.package)},"


def _unknown_to(bindings: _Bindings, root: Any, index: int, graph: Graph) -> Iterator[tuple[str, str]]:
    types, operators, details = map(_numbers_of, (bindings.types, bindings.operators, bindings.details))
    stored = root.Subgraphs(index)
    for tensor in map(stored.Tensors, range(stored.TensorsLength())):
        name = (tensor.Name() or b"").decode(errors="replace")
        if tensor.Type() not in types:
            yield name, f"the tensor type number {tensor.Type()}"
        if (quantization := tensor.Quantization()) and quantization.DetailsType() not in details:
            yield name, "quantization in blocks"
    for position, op in enumerate(graph.operators):
        if root.OperatorCodes(stored.Operators(position).OpcodeIndex()).BuiltinCode() not in operators:
            yield op.name, f"the operator {op.kind}"


def _numbers_of(enum: Any) -> set[int]:
    return {number for number in vars(enum).values() if isinstance(number, int)}
