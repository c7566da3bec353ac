"""Quantized forms that LiteRT's GPU accelerator takes and then gets wrong, each beside an equivalent.

Applications choose the accelerator at run time, so these matter to every model for LiteRT.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from qtool.model import Graph, Model, Operator
from qtool.targets.finding import Finding, Severity
from qtool.targets.quirks import is_grouped
from qtool.targets.weight_schemes import WeightScheme
from qtool.transforms.editing import with_versions
from qtool.transforms.legalize import quantized_layers as layers
from qtool.transforms.legalize.guard_shared_buffers import guard_shared_buffers
from qtool.transforms.legalize.quantized_layers import Producers, unpacked_codes
from qtool.transforms.legalize.windows import strides


class Hazard(NamedTuple):
    kinds: str  # between spaces
    holds: Callable[[Operator, Producers], bool]
    fault: str  # what the accelerator does, with {kind} to fill in
    rewrite_pattern: Callable[[Operator, Producers], list[Operator] | None]
    in_bundles: bool = True  # LiteRT-LM prepares weights in a way of its own


def _reads_codes(op: Operator) -> bool:
    return op.operand(1).is_constant and op.operand(1).quantization is not None


def _is_pointwise(op: Operator) -> bool:
    return op.operand(1).shape[1:3] == (1, 1) and len(op.operand(0).shape) == 4


def _skips_pixels(op: Operator, _: Producers) -> bool:
    return _reads_codes(op) and _is_pointwise(op) and max(strides(op)) > 1


def _mixes_groups(op: Operator, producers: Producers) -> bool:
    is_wrong = (_reads_codes(op) and _is_pointwise(op)) or unpacked_codes(op.operand(1), producers) is not None
    has_plain_bias = (bias := op.input(2)) is None or bias.is_constant
    return is_wrong and len(op.operand(0).shape) == 4 and is_grouped(op) and has_plain_bias


def _unpacks_several_filters(op: Operator, producers: Producers) -> bool:
    has_multiplier = len(op.operand(0).shape) == 4 and op.operand(1).shape[-1:] > op.operand(0).shape[-1:]
    return has_multiplier and unpacked_codes(op.operand(1), producers) is not None


def _flattens(op: Operator, _: Producers) -> bool:
    """The accelerator takes the first axis for the rows, and the last for the features."""
    shape = op.operand(0).declared_shape
    has_rows = len(shape) > 1 and shape[-1] == op.operand(1).shape[-1] and set(shape[1:-1]) <= {1}
    return _reads_codes(op) and bool(shape) and not (has_rows or op.options.get("keep_num_dims"))


def _unpacks_matrix(op: Operator, producers: Producers) -> bool:
    return any(1 < len(tensor.shape) < 4 and unpacked_codes(tensor, producers) for tensor in op.operands)


def _unpacks_weights(op: Operator, producers: Producers) -> bool:
    return len(op.operand(1).shape) == 2 and unpacked_codes(op.operand(1), producers) is not None


def _leaves_a_part(op: Operator, producers: Producers) -> bool:
    return {part in producers for part in op.outputs if part.quantization} == {True, False}


def _broadcasts_codes(op: Operator, _: Producers) -> bool:
    """The accelerator adds the missing axes itself, and then reads the codes as floats. A scalar is spared."""
    first, second = op.operands
    is_computed = all(tensor.quantization and tensor.shape and not tensor.is_constant for tensor in op.operands)
    return is_computed and len(first.shape) != len(second.shape) and op.outputs[0].dtype != "int16"


def _has_table(code: str) -> Callable[[Operator, Producers], bool]:
    return lambda op, _: _reads_codes(op) and op.operand(1).shape[0] > 1 and WeightScheme.of(op.operand(1)).code == code


_UNPACKED = "refuses a model in which a DEQUANTIZE of integer weights feeds {kind}"
_UNREAD_PART = "crashes on a quantized {kind} with a part that nothing reads"
_ONE_SCALE = "miscomputes an EMBEDDING_LOOKUP whose table has one scale"
_HAZARDS = (
    Hazard("CONV_2D", _skips_pixels, "ignores the stride of a quantized 1x1 CONV_2D", layers.stride_as_slice),
    Hazard("CONV_2D", _mixes_groups, "ignores the groups of this quantized CONV_2D", layers.convolution_for_each_group),
    Hazard(
        "DEPTHWISE_CONV_2D",
        _unpacks_several_filters,
        "crashes where a DEQUANTIZE of integer weights feeds a DEPTHWISE_CONV_2D with a depth multiplier",
        layers.depthwise_on_copies,
    ),
    Hazard(
        "FULLY_CONNECTED",
        _flattens,
        "refuses or miscomputes a quantized FULLY_CONNECTED that flattens its input",
        layers.dense_on_rows,
    ),
    Hazard(
        "ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE",
        _broadcasts_codes,
        "miscomputes a quantized {kind} of two tensors with different numbers of axes",
        layers.with_equal_ranks,
    ),
    Hazard("SPLIT SPLIT_V", _leaves_a_part, _UNREAD_PART, layers.slices_for_split),
    Hazard("UNPACK", _leaves_a_part, _UNREAD_PART, layers.slices_for_unpack),
    Hazard("FULLY_CONNECTED", _unpacks_weights, _UNPACKED, layers.dense_as_convolution),
    Hazard("EMBEDDING_LOOKUP", _unpacks_weights, _UNPACKED, layers.lookup_of_codes),
    Hazard("BATCH_MATMUL GATHER GATHER_ND", _unpacks_matrix, _UNPACKED, layers.unpack_on_four_axes),
    Hazard("EMBEDDING_LOOKUP", _has_table("8t"), _ONE_SCALE, layers.lookup_as_gather),
    Hazard("EMBEDDING_LOOKUP", _has_table("4t"), _ONE_SCALE, layers.scale_for_each_row),
    Hazard(
        "EMBEDDING_LOOKUP",
        _has_table("4b"),
        "crashes on a table in blocks, outside a LiteRT-LM bundle",
        layers.scales_in_a_second_lookup,
        in_bundles=False,
    ),
)


def avoid_hazards(model: Model) -> None:
    for graph in model.graphs:
        _rewrite_hazards(graph, model)


def findings(model: Model, severity: Severity, target: str) -> Iterator[Finding]:
    for graph in model.graphs:
        for op, hazard in _hazards(graph, _producers_of_what_is_read(graph), model):
            message = f"LiteRT's GPU accelerator {hazard.fault.format(kind=op.kind)}."
            fixed = " --input-shape ..." * (op.outputs[0].declared_shape.count(-1) > 1)  # a RESHAPE infers only one
            remedy = f"`qtool quantize --target {target}{fixed}`, which writes an equivalent form"
            yield Finding(severity, op.name, "gpu", message, f"Quantize the float model with {remedy}.", "run")


def int16_findings(model: Model) -> Iterator[Finding]:
    """The one hazard without an equivalent."""
    results = (tensor for op in model.operators() for tensor in op.outputs)
    if first := next((tensor for tensor in results if tensor.dtype == "int16" and tensor.quantization), None):
        message = "LiteRT's GPU accelerator takes some operators with int16 activations, and miscomputes them."
        yield Finding("warning", first.name, "gpu", message, "Keep this model off the GPU, or use --mode int8.", "run")


def _producers_of_what_is_read(graph: Graph) -> Producers:
    read = {tensor for op in graph.operators for tensor in op.operands}.union(graph.outputs)
    return {tensor: op for tensor, op in graph.producers().items() if tensor in read}


def _hazards(graph: Graph, producers: Producers, model: Model) -> Iterator[tuple[Operator, Hazard]]:
    for hazard in _HAZARDS:
        kinds = hazard.kinds.split() if hazard.in_bundles or not model.is_bundled else ()
        yield from ((op, hazard) for op in graph.operators if op.kind in kinds and hazard.holds(op, producers))


def _rewrite_hazards(graph: Graph, model: Model) -> None:
    """One mend may need another, as a convolution with a stride and groups does."""
    producers = _producers_of_what_is_read(graph)
    hazards = _hazards(graph, producers, model)
    mended = {op: with_versions(steps) for op, hazard in hazards if (steps := hazard.rewrite_pattern(op, producers))}
    if not mended:
        return
    graph.operators = [step for op in graph.operators for step in mended.get(op, [op])]
    read = _producers_of_what_is_read(graph)
    graph.operators = [op for op in graph.operators if op.kind != "DEQUANTIZE" or op.outputs[0] in read]
    guard_shared_buffers(graph)
    graph.tidy()
    _rewrite_hazards(graph, model)
