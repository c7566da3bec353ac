"""The rules of `qtool check` that concern a file as a whole, or that must read its weights."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qtool.model import Model
from qtool.operators import record_of
from qtool.targets.finding import Finding, Severity
from qtool.targets.target import Target
from qtool.transforms.canonicalize.size_detections import unsized_detections
from qtool.transforms.reach_signatures import unreachable_signatures

_EXPORT_STATIC = "Fix it with `qtool quantize --input-shape`, or export the model with static shapes."


def findings(model: Model, target: Target, is_file: bool) -> Iterator[Finding]:
    """Unless `is_file`, the model is in memory, and could yet be saved in any format."""
    if is_file:
        yield from container_findings(model, target)
    yield from _signature_inputs(model)
    yield from _undefined_weights(model)
    if target.static_memory:
        yield from _static_memory(model, target)
    if not target.reads_sparse_weights:
        yield from _sparse_tensors(model, target)
    yield from target.weight_findings(model)


def container_findings(model: Model, target: Target) -> Iterator[Finding]:
    convert = f"Convert it, with `qtool convert -o MODEL.{target.format}`."
    if model.format not in (target.format, *target.also_reads):
        message = f"{target.title} runs .{target.format} files, and this is a .{model.format} file."
        severity: Severity = "warning" if model.format in target.imports else "error"
        yield Finding(severity, None, "format", message, convert, target.evidence)
    if model.extras.get("offset_buffers") and not target.reads_offset_buffers:
        message = f"{target.title} crashes or computes garbage on weights that are stored after the flatbuffer."
        yield Finding("error", None, "offset-buffers", message, convert, target.evidence)


def _signature_inputs(model: Model) -> Iterator[Finding]:
    """Teachable Machine's quantized exports have this."""
    for signature in model.signatures:
        for tensor in (tensor for tensor in signature.inputs.values() if tensor not in signature.graph.inputs):
            message = f"The signature {signature.key!r} names this inner tensor, so a call by it ignores the input."
            remedy = "Set the input by its index, or quantize the float model with qtool."
            yield Finding("warning", tensor.name, "signature-input", message, remedy, "run")


def _undefined_weights(model: Model) -> Iterator[Finding]:
    """Float16 weights reach their layer through a DEQUANTIZE."""
    readers = (op for op in model.operators() if record_of(op).is_layer or op.kind == "DEQUANTIZE")
    for tensor in dict.fromkeys(tensor for op in readers for tensor in op.operands):
        is_dense_float = tensor.is_constant and tensor.dtype in ("float32", "float16") and not tensor.sparsity
        if is_dense_float and any(np.isnan(slab).any() for _, slab in tensor.slabs()):
            message, remedy = "Some of these weights are NaN.", "Export the model again from weights that are finite."
            yield Finding("error", tensor.name, "nan-weights", message, remedy, "read")


def _static_memory(model: Model, target: Target) -> Iterator[Finding]:
    for tensor in model.graphs[0].inputs:
        if -1 in tensor.declared_shape[1:]:
            message = f"{target.title} cannot resize a dynamic axis, and takes this input as {list(tensor.shape)}."
            yield Finding("warning", tensor.name, "dynamic-shape", message, _EXPORT_STATIC, "read")
    for tensor, shape in unsized_detections(model).items():
        message = f"{target.title} sets aside {list(tensor.shape)} for this output, and then writes {list(shape)}."
        remedy = f"Quantize the float model with --target {target.name}, which stores the shape."
        yield Finding("error", tensor.name, "output-shape", message, remedy, target.evidence)
    if len(model.entry_graphs()) > 1 and not target.calls_any_signature:
        message = f"{target.title} calls only the first of the model's signatures."
        if unreachable_signatures(model):
            message += " The others can crash a microcontroller as it loads the file."
        yield Finding("warning", None, "signatures", message, "Export one model for each.", "read")


def _sparse_tensors(model: Model, target: Target) -> Iterator[Finding]:
    for tensor in model.tensors():
        if tensor.sparsity:
            message, remedy = f"{target.title} reads no sparse weights.", "`qtool quantize` stores them dense."
            yield Finding("error", tensor.name, "sparse-weights", message, remedy, "read")
