"""The rules of `qtool check` that concern a file as a whole, or that must read its weights."""

from __future__ import annotations

from collections.abc import Iterator

from qtool.analysis import second_reader
from qtool.model import Model, Tensor
from qtool.targets import Finding, Target

_ON_MICRO = ("tflite-micro", "ethos-u")
_EXPORT_STATIC = "Fix it with `qtool quantize --input-shape`, or export the model with static shapes."


def findings(model: Model, target: Target, path: str | None) -> Iterator[Finding]:
    """`path` is the file that holds exactly this model, if there is one."""
    if path:
        yield from _container(model, target)
        yield from second_reader.findings(model, path)
    if target.name in (*_ON_MICRO, "onert-micro"):
        yield from _static_memory(model, target)
    if target.name == "litert":
        yield from _lowest_weight_codes(model)
    else:
        yield from _sparse_tensors(model, target)


def _container(model: Model, target: Target) -> Iterator[Finding]:
    convert = f"Convert it, with `qtool convert -o MODEL.{target.format}`."
    if model.format != target.format and target.name != "onert":  # onert reads both
        message = f"{target.title} runs .{target.format} files, and this is a .{model.format} file."
        # ONE has an importer for TFLite.
        yield Finding("warning" if target.name == "one" else "error", None, "format", message, convert, target.evidence)
    if model.extras.get("offset_buffers") and target.name in ("tflite-micro", "onert", "onert-micro"):
        message = f"{target.title} crashes or computes garbage on weights that are stored after the flatbuffer."
        yield Finding("error", None, "offset-buffers", message, convert, target.evidence)


def _static_memory(model: Model, target: Target) -> Iterator[Finding]:
    for tensor in model.graphs[0].inputs:
        if -1 in tensor.declared_shape[1:]:
            message = f"{target.title} cannot resize a dynamic axis, and takes this input as {list(tensor.shape)}."
            yield Finding("warning", tensor.name, "dynamic-shape", message, _EXPORT_STATIC, "read")
    if len(model.entry_graphs()) > 1:
        message = f"{target.title} calls only the first of the model's signatures."
        yield Finding("warning", None, "signatures", message, "Export one model for each.", "read")


def _sparse_tensors(model: Model, target: Target) -> Iterator[Finding]:
    for tensor in model.tensors():
        if tensor.sparsity:
            message, remedy = f"{target.title} reads no sparse weights.", "`qtool quantize` stores them dense."
            yield Finding("error", tensor.name, "sparse-weights", message, remedy, "read")


def _lowest_weight_codes(model: Model) -> Iterator[Finding]:
    for op in model.operators():
        weights = op.input(1) if op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED") else None
        if weights and _holds_lowest_int8(weights):
            message = "Weights hold -128, which can overflow LiteRT's kernels for Arm."
            yield Finding("warning", weights.name, "weight-range", message, "Quantize them to -127..127.", "read")


def _holds_lowest_int8(weights: Tensor) -> bool:
    if weights.dtype != "int8" or not weights.is_constant or weights.sparsity:
        return False
    return any(codes.min(initial=0) == -128 for _, codes in weights.slabs())
