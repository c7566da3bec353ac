"""Refuses a model that contradicts itself, before LiteRT or any of qtool's own steps can trip over it."""

from __future__ import annotations

import numpy as np

from qtool.formats import limits
from qtool.formats.faults import Damaged, Unsupported
from qtool.formats.operands import validate_operator
from qtool.formats.sparsity import dense_positions
from qtool.model import Buffer, Graph, Model, Quantization, Tensor
from qtool.model.dtypes import BITS, stored_bytes


def validate(model: Model) -> None:
    if not model.graphs or not (model.graphs[0].operators or model.graphs[0].outputs):
        raise Damaged("it has no graph to run")
    if "COMPRESSION_METADATA" in model.metadata:
        raise Unsupported("the weights are compressed for TFLite Micro", "Give the model from before that step.")
    tensors = list(model.tensors())
    for tensor in tensors:
        _validate_tensor(tensor)
    _validate_parameters([(tensor.name, tensor.quantization) for tensor in tensors if tensor.quantization])
    _validate_sparse([tensor for tensor in tensors if tensor.sparsity])
    for graph in model.graphs:
        for op in graph.operators:
            validate_operator(op)
        _validate_order(graph)
    _validate_calls(model)
    for signature in model.signatures:
        # Converters have left signatures on the inner side of a port's conversion, and LiteRT loads those files.
        graph = signature.graph
        converted = (t for op in graph.operators if op.kind == "QUANTIZE" for t in op.outputs)
        if not {*signature.inputs.values()} <= {*graph.inputs, *converted}:
            raise Damaged(f"signature {signature.key!r} names a tensor that is no input of its graph")


def _validate_tensor(tensor: Tensor) -> None:
    name, shape, data = tensor.name, tensor.shape, tensor.data
    if len(shape) > limits.MAX_RANK:
        raise Unsupported.beyond(f"{len(shape):,} axes in tensor {name!r}", limits.MAX_RANK)
    if shape and min(shape) < 0:
        raise Damaged(f"tensor {name!r} has the shape {list(shape)}")
    if tensor.shape_signature and (len(tensor.shape_signature) != len(shape) or min(tensor.shape_signature) < -1):
        raise Damaged(f"the shape signature of tensor {name!r} does not fit its shape {list(shape)}")
    if data is None or tensor.sparsity or tensor.dtype not in BITS or not data.nbytes:
        # Axes of 0 are left out: NumPy refuses huge shapes even where they hold nothing.
        if (size := tensor.size or tensor.replace(shape=tuple(filter(None, shape))).size) > limits.MAX_ELEMENTS:
            raise Unsupported.beyond(f"{size:,} elements in tensor {name!r}", limits.MAX_ELEMENTS)
    elif data.nbytes != (needed := stored_bytes(tensor.dtype, tensor.size)):
        raise Damaged(f"tensor {name!r} is {tensor.dtype}{list(shape)}, or {needed:,} bytes, but has {data.nbytes:,}")
    if data is not None and tensor.dtype == "string" and tensor.size and not _holds_strings(data, tensor.size):
        raise Damaged(f"tensor {name!r} does not hold the {tensor.size:,} strings of its shape")
    if data is not None and tensor.is_variable:
        raise Damaged(f"tensor {name!r} is both a variable and a constant")
    if tensor.recorded_range and tensor.recorded_range[0].size != tensor.recorded_range[1].size:
        raise Damaged(f"the recorded minima and maxima of tensor {name!r} differ in number")
    if tensor.quantization and not tensor.quantization.block_size:
        _validate_channels(tensor, tensor.quantization)


def _holds_strings(data: Buffer, count: int) -> bool:
    """Strings are stored as their number, where each starts, where the last ends, and then their bytes."""
    if data.nbytes < (header_bytes := 4 * (count + 2)):
        return False
    header = data.read()[:header_bytes].view(np.int32).astype(np.int64)
    return bool(header[0] == count and (np.diff(header[1:], prepend=header_bytes, append=data.nbytes) >= 0).all())


def _validate_channels(tensor: Tensor, quantization: Quantization) -> None:
    scales, zero_points, axis = quantization.scale.size, quantization.zero_point.size, quantization.axis
    if zero_points != scales:
        raise Damaged(f"tensor {tensor.name!r} has {scales} scales but {zero_points} zero points")
    if scales > 1 and not (0 <= axis < len(tensor.shape) and tensor.shape[axis] == scales):
        raise Damaged(f"tensor {tensor.name!r} has {scales} scales along axis {axis} of the shape {list(tensor.shape)}")


def _validate_parameters(named: list[tuple[str, Quantization]]) -> None:
    """A scale of 0 passes: converters write it, and `check` reports it."""

    def are_sound(batch: list[tuple[str, Quantization]]) -> bool:
        scales = np.concatenate([parameters.scale for _, parameters in batch], axis=None)
        zero_points = np.concatenate([parameters.zero_point for _, parameters in batch], axis=None)
        return bool(((scales >= 0) & (scales < np.inf) & (zero_points == zero_points.astype(np.int32))).all())

    if named and not are_sound(named):
        name = next(entry[0] for entry in named if not are_sound([entry]))
        detail = f"tensor {name!r} has a scale that is negative or not finite, or a zero point beyond int32"
        remedy = "Download it again or, if another quantizer wrote it, quantize the float model with qtool."
        raise Damaged(detail, remedy)


def _validate_sparse(tensors: list[Tensor]) -> None:
    size = sum(stored_bytes(tensor.dtype, tensor.size) for tensor in tensors if tensor.dtype in BITS)
    if size > limits.MAX_DENSIFIED_BYTES:
        raise Unsupported.beyond(f"sparse tensors that stand for {size:,} bytes", limits.MAX_DENSIFIED_BYTES)
    for tensor in tensors:
        dense_positions(tensor)


def _validate_order(graph: Graph) -> None:
    """Each tensor gets its value in one place, ahead of its readers."""
    defined = {tensor for tensor in graph.tensors if tensor.data is not None}

    def define(tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor in defined:
                raise Damaged(f"tensor {tensor.name!r} gets its value in two places")
            defined.add(tensor)

    define(graph.inputs)
    computed = graph.producers()
    for op in graph.operators:
        for tensor in op.inputs:
            if tensor is None or tensor in defined or tensor.is_variable:
                continue
            if tensor in computed:
                raise Damaged(f"{op.label} reads tensor {tensor.name!r} before it is computed")
            if op.kind != "CUSTOM":  # accelerators' operators take scratch memory as inputs
                raise Damaged(f"{op.label} reads tensor {tensor.name!r}, which has no data and is never computed")
        define(op.outputs)
    for tensor in graph.outputs:
        if tensor not in defined and not tensor.is_variable:
            raise Damaged(f"the output {tensor.name!r} is never computed")


def _validate_calls(model: Model) -> None:
    depths: dict[Graph, int] = {}
    for graph in model.graphs:
        _depth(model, graph, (), depths)


def _depth(model: Model, graph: Graph, callers: tuple[Graph, ...], depths: dict[Graph, int]) -> int:
    """Not a closure: one that calls itself would keep the model, and so its file's mapping, from being freed."""
    if graph in callers:
        raise Damaged(f"subgraph {model.graphs.index(graph)} calls itself, directly or through others")
    if len(callers) + depths.get(graph, 0) > limits.MAX_NESTING:
        raise Unsupported.beyond("more levels of nested subgraphs", limits.MAX_NESTING)
    if graph not in depths:
        callees = [callee for op in graph.operators for callee in op.subgraphs.values()]
        depths[graph] = max((1 + _depth(model, callee, (*callers, graph), depths) for callee in callees), default=0)
    return depths[graph]
