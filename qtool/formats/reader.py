"""Turns the tables of a TFLite or Circle file into a Model. Indices are checked here, and meaning in `validation`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from qtool.formats import schema
from qtool.formats.blocks import attach_block_scales
from qtool.formats.builtins import BUILTINS, builtin_of, kind_of
from qtool.formats.decoder import Decoder, Fields
from qtool.formats.faults import Damaged, Unsupported
from qtool.formats.option_tables import ENUMS, SECOND_UNION, options_layout
from qtool.model import Array, ArrayBuffer, Graph, MappedBuffer, Model, Operator, Quantization, Signature, Tensor

Item = TypeVar("Item")

_EXPORT_WITHOUT = "Export the model without that feature."
_NO_VALUES: Array = np.empty(0, np.float32)


def read_model(file: Decoder, dialect: schema.Dialect) -> Model:
    return _Reader(file, dialect).model()


def _pick(items: Sequence[Item], index: int, what: str) -> Item:
    if not 0 <= index < len(items):
        raise Damaged(f"it refers to {what} {index}, but has only {len(items)}")
    return items[index]


def _named(names: Mapping[int, Item], number: int, what: str) -> Item:
    if number not in names:
        raise Unsupported(f"the model has an unknown {what}, number {number}", "It is damaged, or needs a newer qtool.")
    return names[number]


def _pick_tensors(tensors: list[Tensor], indices: Sequence[int] | None) -> list[Tensor]:
    return [_pick(tensors, index, "tensor") for index in indices or ()]


class _Reader:
    def __init__(self, file: Decoder, dialect: schema.Dialect) -> None:
        self._file, self._dialect = file, dialect
        self._enums = {**ENUMS, "dtype": dialect.dtypes}
        self._has_offset_buffers = False
        self._root = root = file.root(schema.MODEL)
        if dialect is schema.TFLITE and root["version"] != dialect.version:
            raise Damaged(f"it gives its schema's version as {root['version']}, and runtimes take only 3")
        self._buffers = [self._buffer(fields) for fields in file.tables(schema.BUFFER, root["buffers"])]
        self._codes = [self._code(fields) for fields in file.tables(schema.OPERATOR_CODE, root["operator_codes"])]
        # Made empty first, because an operator may call a later graph.
        self._graphs = [Graph("", [], [], []) for _ in root["subgraphs"] or ()]

    def model(self) -> Model:
        root, file = self._root, self._file
        for graph, fields in zip(self._graphs, file.tables(self._dialect.subgraph, root["subgraphs"]), strict=True):
            self._fill_graph(graph, fields)
        model = Model(self._graphs, description=root["description"] or "", format=self._dialect.name)
        model.signatures = [self._signature(fields) for fields in file.tables(schema.SIGNATURE, root["signature_defs"])]
        for entry in file.tables(schema.METADATA, root["metadata"]):
            if entry["name"] != schema.OFFSET_LAYOUT_KEY:
                model.metadata[entry["name"] or ""] = self._content(entry["buffer"])
        if root["metadata_buffer"]:
            model.extras["metadata_buffer"] = [self._content(index) for index in root["metadata_buffer"]]
        if self._has_offset_buffers:
            model.extras["offset_buffers"] = True
        if file.unknown_fields:
            model.extras["unknown_fields"] = list(dict.fromkeys(file.unknown_fields))
        return model

    def _buffer(self, fields: Fields) -> MappedBuffer | None:
        data: MappedBuffer | None = fields["data"]
        if fields["offset"] > 1:  # the converter leaves 1 as a placeholder in empty buffers
            data, self._has_offset_buffers = self._file.span(fields["offset"], fields["size"]), True
        return data if data and data.nbytes else None

    def _content(self, buffer_index: int) -> bytes:
        return self._file.copy(_pick(self._buffers, buffer_index, "buffer"))

    def _code(self, fields: Fields) -> tuple[str, str, int]:
        old, new = fields["deprecated_builtin_code"], fields["builtin_code"]
        # Old files leave the new field at 0, so the larger of the two would turn Circle's own operators into ADD.
        code = old if self._dialect.has_negative_codes and old < 0 else max(old, new)
        if code < 0 and not self._dialect.has_negative_codes:
            raise Damaged(f"it has the operator code {code}")
        kind = kind_of(code)
        return kind, (fields["custom_code"] or "") if kind == "CUSTOM" else "", fields["version"]

    def _fill_graph(self, graph: Graph, fields: Fields) -> None:
        if fields.get("data_format"):
            raise Unsupported("the model has a channels-first subgraph", "Convert it with ONE's circle2circle first.")
        tensors = [self._tensor(table) for table in self._file.tables(self._dialect.tensor, fields["tensors"])]
        graph.name, graph.tensors = fields["name"] or "", tensors
        graph.inputs = _pick_tensors(tensors, fields["inputs"])
        graph.outputs = _pick_tensors(tensors, fields["outputs"])
        graph.operators = [
            self._operator(op, tensors) for op in self._file.tables(schema.OPERATOR, fields["operators"])
        ]
        if fields["debug_metadata_index"] != -1:
            graph.extras["debug_metadata_index"] = fields["debug_metadata_index"]
        attach_block_scales(graph)
        _mark_empty_constants(graph)
        _forget_stored_results(graph)

    def _tensor(self, fields: Fields) -> Tensor:
        tensor = Tensor(
            fields["name"] or "",
            fields["shape"] or (),
            _named(self._dialect.dtypes, fields["type"], "tensor type"),
            _pick(self._buffers, fields["buffer"], "buffer") if fields["buffer"] else None,
            shape_signature=fields["shape_signature"] or None,
            is_variable=fields["is_variable"],
            has_rank=fields["has_rank"],
        )
        if fields.get("external_buffer"):
            raise Unsupported(f"tensor {tensor.name!r} is an external buffer, kept in another file", _EXPORT_WITHOUT)
        if fields.get("compression_type"):
            raise Unsupported(f"tensor {tensor.name!r} has Huffman-compressed weights", _EXPORT_WITHOUT)
        if fields["quantization"]:
            self._add_quantization(tensor, self._file.table(schema.QUANTIZATION, fields["quantization"]))
        if fields["sparsity"]:
            tensor.sparsity = self._sparsity(self._file.table(schema.SPARSITY, fields["sparsity"]))
        if fields["variant_tensors"]:
            tensor.extras["variant_tensors"] = [
                variant | {"type": _named(self._dialect.dtypes, variant["type"], "tensor type")}
                for variant in self._file.tables(schema.VARIANT, fields["variant_tensors"])
            ]
        return tensor

    def _add_quantization(self, tensor: Tensor, fields: Fields) -> None:
        low, high, scale, zero_point = fields["min"], fields["max"], fields["scale"], fields["zero_point"]
        if low is not None and high is not None and low.size and high.size:
            tensor.recorded_range = low, high
        # Runtimes ignore a scale on a float tensor.
        if scale is not None and scale.size and tensor.dtype not in ("float16", "float32", "float64"):
            # Older converters gave a depthwise bias the axis of its weights.
            axis = fields["quantized_dimension"] if len(tensor.shape) > 1 else 0
            tensor.quantization = Quantization(scale, _NO_VALUES if zero_point is None else zero_point, axis)
        if fields["details_type"] and fields["details"]:
            layout = _named(self._dialect.quantization_details, fields["details_type"], "kind of quantization")
            details = self._file.table(layout, fields["details"])
            if layout is schema.MULTI_AXIS or details.get("block_shape"):
                feature = "multi-axis quantization" if layout is schema.MULTI_AXIS else "a block_shape"
                raise Unsupported(f"tensor {tensor.name!r} has {feature}", "Start from the float model.")
            tensor.extras[layout.name] = details

    def _sparsity(self, fields: Fields) -> Fields:
        dimensions = self._file.tables(schema.SPARSE_DIMENSION, fields["dim_metadata"])
        for dimension in dimensions:
            for name in ("array_segments", "array_indices"):
                if dimension[name]:
                    layout = _named(schema.SPARSE_INDICES, dimension[f"{name}_type"], "type of sparse index")
                    dimension[name] = self._file.table(layout, dimension[name])["values"]
        return {
            "traversal_order": fields["traversal_order"] or (),
            "block_map": fields["block_map"] or (),
            "dim_metadata": dimensions,
        }

    def _operator(self, fields: Fields, tensors: list[Tensor]) -> Operator:
        kind, custom_code, version = _pick(self._codes, fields["opcode_index"], "operator code")
        op = Operator(
            kind,
            [None if index == -1 else _pick(tensors, index, "tensor") for index in fields["inputs"] or ()],
            _pick_tensors(tensors, fields["outputs"]),
            version=version,
            intermediates=_pick_tensors(tensors, fields["intermediates"]),
            custom_code=custom_code,
            custom_options=fields["custom_options"] or b"",
        )
        if fields["large_custom_options_offset"] > 1:
            span = self._file.span(fields["large_custom_options_offset"], fields["large_custom_options_size"])
            op.custom_options = self._file.copy(span)
        for name in ("custom_options_format", "mutating_variable_inputs", "debug_metadata_index"):
            if fields[name] not in (schema.OPERATOR.defaults[name], ()):
                op.extras[name] = fields[name]
        if tag := builtin_of(kind).options_tag:
            self._add_options(op, tag, fields)
        elif kind not in BUILTINS and (fields["builtin_options"] or fields["builtin_options_2"]):
            self._file.unknown_fields.append(f"the options of {kind}")
        return op

    def _add_options(self, op: Operator, tag: int, fields: Fields) -> None:
        layout = options_layout(tag)
        union = "builtin_options" if tag < SECOND_UNION else "builtin_options_2"
        # Runtimes take a table of another kind for no table at all.
        present = fields[union] and fields[f"{union}_type"] == tag % SECOND_UNION
        options: dict[str, Any] = self._file.table(layout, fields[union]) if present else layout.defaults.copy()
        for name, type_name, _ in layout.fields.values():
            if type_name in self._enums:
                options[name] = _named(self._enums[type_name], options[name], name.replace("_", " "))
            elif type_name == "subgraph":
                op.subgraphs[name] = _pick(self._graphs, options.pop(name), "subgraph")
            elif type_name == "[subgraph]":
                for position, index in enumerate(options.pop(name) or ()):
                    op.subgraphs[f"{name}.{position}"] = _pick(self._graphs, index, "subgraph")
            elif options[name] is None:
                options[name] = {"string": "", "bytes": b""}.get(type_name, ())
        op.options = options

    def _signature(self, fields: Fields) -> Signature:
        graph = _pick(self._graphs, fields["subgraph_index"], "subgraph")

        def ports(positions: list[int] | None) -> dict[str, Tensor]:
            entries = self._file.tables(schema.TENSOR_MAP, positions)
            return {entry["name"] or "": _pick(graph.tensors, entry["tensor_index"], "tensor") for entry in entries}

        return Signature(fields["signature_key"] or "", graph, ports(fields["inputs"]), ports(fields["outputs"]))


def _forget_stored_results(graph: Graph) -> None:
    """onnx2tf also stores some shapes that it computes, and LiteRT goes by the operator."""
    for tensor in (tensor for op in graph.operators if op.kind == "GATHER" for tensor in op.outputs):
        if tensor.dtype in ("int32", "int64"):
            tensor.data = None


def _mark_empty_constants(graph: Graph) -> None:
    """A constant without elements, such as the shape of a scalar, looks like an activation that nothing computes."""
    if empty := [tensor for tensor in graph.tensors if 0 in tensor.shape and not tensor.is_variable]:
        computed = {*graph.inputs, *graph.producers(), *(t for op in graph.operators for t in op.intermediates)}
        for tensor in empty:
            if tensor.data is None and tensor not in computed:
                tensor.data = ArrayBuffer(_NO_VALUES)
