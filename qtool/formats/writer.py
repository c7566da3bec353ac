"""Writes a Model as TFLite or Circle: the tables first, then the weights, streamed."""

from __future__ import annotations

from typing import Any, BinaryIO

import numpy as np

from qtool.formats import schema
from qtool.formats.blocks import block_tensors
from qtool.formats.builtins import builtin_of
from qtool.formats.encoder import ALIGNMENT, Encoder
from qtool.formats.faults import Unsupported
from qtool.formats.layout import Field, Layout
from qtool.formats.option_tables import ENUMS, SECOND_UNION, options_layout
from qtool.formats.requirements import required_code
from qtool.formats.staleness import current_metadata
from qtool.model import ArrayBuffer, Buffer, Graph, Model, Operator, Signature, Tensor

# Offsets within a FlatBuffer are signed 32-bit numbers. TFLite Micro misreads the layout that larger files need.
MAX_FLATBUFFER_BYTES = (1 << 31) - 1
# Even in that layout, shapes, axes and the like stay within the FlatBuffer.
_SMALL_BYTES = 256
# LiteRT registers no version 1 of this operator, which is the version that Circle's tools give to all.
_LOWEST_VERSIONS = {"BROADCAST_TO": 2}


def write_model(model: Model, file: BinaryIO, dialect: schema.Dialect) -> int:
    contents = _Contents(model)
    contents.lay_out(offset_layout=False)
    tables = _Tables(contents, dialect).encode() if contents.size < MAX_FLATBUFFER_BYTES else None
    if tables is None or len(tables) + contents.size > MAX_FLATBUFFER_BYTES:
        tables = _large_tables(contents, dialect)
    file.write(tables)
    written = 0
    for buffer, start in contents.starts.items():
        length = b"" if buffer in contents.outside else buffer.nbytes.to_bytes(4, "little")
        file.write(length.rjust(start - written, b"\0"))
        written = start + sum(file.write(piece.data) for piece in buffer.pieces())
        assert written == start + buffer.nbytes, "a buffer yielded another size than it declared"
    return len(tables) + written


def _large_tables(contents: _Contents, dialect: schema.Dialect) -> bytes:
    contents.lay_out(offset_layout=True)
    # The offsets depend on the size of the tables, but that size does not depend on the offsets.
    size = len(_Tables(contents, dialect).encode())
    return _Tables(contents, dialect, size).encode()


def _bytes_buffer(content: bytes) -> Buffer:
    return ArrayBuffer(np.frombuffer(content, np.uint8))


class _Contents:
    """Numbers the tensors, and places the buffers after the tables."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.block_tensors: dict[Tensor, list[Tensor]] = {}
        self._block_buffers: dict[tuple[Buffer | Tensor, bytes], Buffer] = {}
        self.indices = {graph: self._number_tensors(graph) for graph in model.graphs}
        self.metadata = {name: _bytes_buffer(content) for name, content in current_metadata(model).items()}
        self.unnamed_metadata = [_bytes_buffer(content) for content in model.extras.get("metadata_buffer", ())]
        self.starts: dict[Buffer, int] = {}  # counted from the end of the tables
        self.outside: set[Buffer] = set()  # found by offset, and not part of the FlatBuffer
        self.size = 0

    def lay_out(self, offset_layout: bool) -> None:
        # Even a constant without elements keeps its buffer, or the GPU accelerator takes it for an activation.
        weights = [t.data for tensors in self.indices.values() for t in tensors if t.data]
        if offset_layout:
            self.metadata[schema.OFFSET_LAYOUT_KEY] = _bytes_buffer(b"outside flatbuffers")
            self.outside = {buffer for buffer in weights if buffer.nbytes > _SMALL_BYTES}
        buffers = dict.fromkeys([*weights, *self.metadata.values(), *self.unnamed_metadata])
        self.starts, self.size = {}, 0
        for buffer in sorted(buffers, key=self.outside.__contains__):
            start = self.size + 4  # after its length
            self.starts[buffer] = start = start + -start % ALIGNMENT
            self.size = start + buffer.nbytes

    def _number_tensors(self, graph: Graph) -> dict[Tensor, int]:
        tensors = list(dict.fromkeys([*graph.tensors, *graph.used_tensors()]))
        for tensor in tensors.copy():
            if tensor.quantization and tensor.quantization.block_size:
                if tensor not in self.block_tensors:  # one tensor may stand in several graphs
                    holders = block_tensors(tensor, tensor.quantization)
                    self.block_tensors[tensor] = [self._stored_once(tensor, holder) for holder in holders]
                tensors += self.block_tensors[tensor]
        return {tensor: index for index, tensor in enumerate(tensors)}

    def _stored_once(self, weights: Tensor, holder: Tensor) -> Tensor:
        """Tensors that share their weights also share the buffers of their block parameters, where those are equal."""
        content = holder.array().tobytes()
        key = weights.data or weights, content
        return holder.replace(data=self._block_buffers.setdefault(key, _bytes_buffer(content)))


class _Tables:
    def __init__(self, contents: _Contents, dialect: schema.Dialect, own_size: int = 0) -> None:
        self._contents, self._dialect, self._own_size = contents, dialect, own_size
        self._out = Encoder()
        self._graphs = {graph: index for index, graph in enumerate(contents.indices)}
        self._buffers: dict[Buffer | None, int] = {buffer: index for index, buffer in enumerate(contents.starts, 1)}
        self._codes: dict[tuple[str, str, int], int] = {}
        enums = {**ENUMS, "dtype": dialect.dtypes}
        self._enums = {enum: {name: number for number, name in names.items()} for enum, names in enums.items()}

    def encode(self) -> bytes:
        out, contents, model = self._out, self._contents, self._contents.model
        buffers = [out.table(schema.BUFFER), *(self._buffer(*entry) for entry in contents.starts.items())]
        graphs = [self._graph(graph) for graph in model.graphs]
        if self._dialect is schema.TFLITE and (required := required_code(model)):
            self._codes.setdefault((required[0], "", required[1]), len(self._codes))
        metadata = [
            out.table(schema.METADATA, name=out.string(name), buffer=self._buffers[buffer])
            for name, buffer in contents.metadata.items()
        ]
        unnamed_metadata = [self._buffers[buffer] for buffer in contents.unnamed_metadata]
        root = out.table(
            schema.MODEL,
            version=self._dialect.version,
            operator_codes=out.tables([self._code(*key) for key in self._codes]),
            subgraphs=out.tables(graphs),
            description=out.string(model.description),
            buffers=out.tables(buffers),
            metadata_buffer=out.vector(unnamed_metadata) if unnamed_metadata else None,
            metadata=out.tables(metadata) if metadata else None,
            signature_defs=out.tables(list(map(self._signature, model.signatures))) if model.signatures else None,
        )
        return out.finish(root, self._dialect.identifier)

    def _buffer(self, buffer: Buffer, start: int) -> int:
        if buffer in self._contents.outside:
            return self._out.table(schema.BUFFER, offset=self._own_size + start, size=buffer.nbytes)
        return self._out.table(schema.BUFFER, data=4 - start)

    def _code(self, kind: str, custom_code: str, version: int) -> int:
        code = builtin_of(kind).code
        return self._out.table(
            schema.OPERATOR_CODE,
            deprecated_builtin_code=min(code, schema.CODE_PLACEHOLDER),
            custom_code=self._out.string(custom_code) if kind == "CUSTOM" else None,
            version=version if self._dialect is schema.CIRCLE else max(version, _LOWEST_VERSIONS.get(kind, 1)),
            builtin_code=code,
        )

    def _graph(self, graph: Graph) -> int:
        out, indices = self._out, self._contents.indices[graph]
        return out.table(
            self._dialect.subgraph,
            tensors=out.tables([self._tensor(tensor, indices) for tensor in indices]),
            inputs=out.vector([indices[tensor] for tensor in graph.inputs]),
            outputs=out.vector([indices[tensor] for tensor in graph.outputs]),
            operators=out.tables([self._operator(op, indices) for op in graph.operators]),
            name=out.string(graph.name),
            debug_metadata_index=graph.extras.get("debug_metadata_index", -1),
        )

    def _tensor(self, tensor: Tensor, indices: dict[Tensor, int]) -> int:
        out, dtypes = self._out, self._enums["dtype"]
        variants = [
            self._plain_table(schema.VARIANT, variant | {"type": dtypes[variant["type"]]})
            for variant in tensor.extras.get("variant_tensors", ())
        ]
        return out.table(
            self._dialect.tensor,
            shape=out.vector(tensor.shape),
            type=dtypes[tensor.dtype],
            buffer=self._buffers.get(tensor.data, 0),
            name=out.string(tensor.name),
            quantization=self._quantization(tensor, indices),
            is_variable=tensor.is_variable,
            sparsity=self._sparsity(tensor.sparsity) if tensor.sparsity else None,
            shape_signature=out.vector(tensor.shape_signature) if tensor.shape_signature else None,
            has_rank=tensor.has_rank,
            variant_tensors=out.tables(variants) if variants else None,
        )

    def _quantization(self, tensor: Tensor, indices: dict[Tensor, int]) -> int | None:
        out, quantization, details = self._out, tensor.quantization, tensor.extras
        fields: dict[str, Any] = {}
        if tensor.recorded_range:
            fields["min"], fields["max"] = (out.array(bound, "float32") for bound in tensor.recorded_range)
        if quantization and quantization.block_size:
            scales, zero_points, *_ = *(indices[holder] for holder in self._contents.block_tensors[tensor]), -1
            blocks = {"scales": scales, "zero_points": zero_points, "block_size": quantization.block_size}
            details = {schema.BLOCKWISE.name: blocks}
        elif quantization:
            fields["scale"] = out.array(quantization.scale, "float32")
            fields["zero_point"] = out.array(quantization.zero_point, "int64")
            fields["quantized_dimension"] = quantization.axis
        for tag, layout in self._dialect.quantization_details.items() if details else ():
            if layout.name in details:
                fields["details_type"], fields["details"] = tag, self._plain_table(layout, details[layout.name])
        return out.shared_table(schema.QUANTIZATION, **fields) if fields else None

    def _sparsity(self, sparsity: dict[str, Any]) -> int:
        dimensions = []
        for dimension in sparsity["dim_metadata"]:
            vectors = {
                name: self._plain_table(schema.SPARSE_INDICES[dimension[f"{name}_type"]], {"values": dimension[name]})
                for name in ("array_segments", "array_indices")
                if dimension.get(name) is not None
            }
            dimensions.append(self._plain_table(schema.SPARSE_DIMENSION, dimension | vectors))
        return self._plain_table(schema.SPARSITY, sparsity | {"dim_metadata": dimensions})

    def _operator(self, op: Operator, indices: dict[Tensor, int]) -> int:
        out = self._out
        fields: dict[str, Any] = {
            name: self._value(schema.OPERATOR.fields[name], op.extras[name]) for name in op.extras
        }
        if len(op.extras.get("mutating_variable_inputs", op.inputs)) != len(op.inputs):
            del fields["mutating_variable_inputs"]
        tag = builtin_of(op.kind).options_tag
        # Some readers prefer an empty new_shape to the shape that RESHAPE's second input gives.
        if tag and (op.kind != "RESHAPE" or len(op.inputs) < 2 or len(op.options.get("new_shape", ()))):
            union = "builtin_options" if tag < SECOND_UNION else "builtin_options_2"
            fields[f"{union}_type"], fields[union] = tag % SECOND_UNION, self._options(op, options_layout(tag))
        return out.table(
            schema.OPERATOR,
            opcode_index=self._codes.setdefault((op.kind, op.custom_code, op.version), len(self._codes)),
            inputs=out.vector([-1 if tensor is None else indices[tensor] for tensor in op.inputs]),
            outputs=out.vector([indices[tensor] for tensor in op.outputs]),
            custom_options=out.blob(op.custom_options) if op.custom_options else None,
            intermediates=out.vector([indices[tensor] for tensor in op.intermediates]) if op.intermediates else None,
            **fields,
        )

    def _options(self, op: Operator, layout: Layout) -> int:
        """Lists and strings are written even when empty, because kernels read them without a check."""
        options = {}
        for name, type_name, _ in layout.fields.values():
            value = op.options.get(name)
            if type_name == "subgraph":
                value = self._graphs[op.subgraphs[name]]
            elif type_name == "[subgraph]":
                value = [self._graphs[graph] for key, graph in op.subgraphs.items() if key.startswith(name)]
            elif value is None:
                value = "" if type_name == "string" else () if type_name.startswith("[") else None
            elif type_name in self._enums:
                value = self._enum(op, type_name, value)
            elif type_name == "bytes":
                value = value or None
            options[name] = value
        return self._plain_table(layout, options)

    def _enum(self, op: Operator, enum: str, name: str) -> int:
        if name not in self._enums[enum]:
            cause = f"{self._dialect.title} cannot hold the {enum} {name} (at {op.name!r})"
            raise Unsupported(cause, "Keep the model in its own format.")
        return self._enums[enum][name]

    def _signature(self, signature: Signature) -> int:
        indices = self._contents.indices[signature.graph]

        def ports(named: dict[str, Tensor]) -> list[int]:
            entries = ({"name": name, "tensor_index": indices[tensor]} for name, tensor in named.items())
            return [self._plain_table(schema.TENSOR_MAP, entry) for entry in entries]

        fields = {
            "inputs": ports(signature.inputs),
            "outputs": ports(signature.outputs),
            "signature_key": signature.key,
            "subgraph_index": self._graphs[signature.graph],
        }
        return self._plain_table(schema.SIGNATURE, fields)

    def _plain_table(self, layout: Layout, values: dict[str, Any]) -> int:
        """A table from values as the decoder gives them."""
        fields = {name: self._value(layout.fields[name], value) for name, value in values.items() if value is not None}
        return self._out.shared_table(layout, **fields)

    def _value(self, field: Field, value: Any) -> Any:
        if field.is_scalar or field.type == "table":
            return value
        if field.type == "string":
            return self._out.string(value)
        if field.type == "bytes":
            return self._out.blob(value)
        if field.type == "[table]":
            return self._out.tables(value)
        return (self._out.array if field.type.startswith("<") else self._out.vector)(value, field.element)
