"""Applies a plan to a copy of the model."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from qtool.model import Graph, Model, Operator, Tensor
from qtool.model.split_outputs import part_name
from qtool.operators import Trait, has_trait, required_version
from qtool.plan import lstm, weights
from qtool.plan.encodings import FLOAT, Encoding
from qtool.plan.planner import Plan
from qtool.targets.modes import STATIC
from qtool.targets.target import Target
from qtool.transforms.legalize.guard_shared_buffers import guard_shared_buffers

_MAX_RESCALING = 1 << 14  # beyond it, QUANTIZE of int16 overflows 32 bits before it saturates


class Rewritten(NamedTuple):
    model: Model
    operators: dict[Operator, Operator]  # each float operator's counterpart


def rewrite(model: Model, plan: Plan, target: Target, file_format: str) -> Rewritten:
    result, tensor_map = model.copy_with_tensor_map()
    result.format = file_format
    operators = dict(zip(model.operators(), result.operators(), strict=True))
    for tensor, twin in tensor_map.items():
        twin.recorded_range = None
        if (encoding := plan.encodings.get(tensor, FLOAT)) != FLOAT:
            twin.dtype, twin.quantization = encoding.dtype, encoding.quantization
    for graph, twin_graph in zip(model.graphs, result.graphs, strict=True):
        before = list(twin_graph.outputs)
        _GraphRewriter(plan, target).rewrite(graph, twin_graph)
        replaced = dict(zip(before, twin_graph.outputs, strict=True))
        for signature in result.signatures:
            if signature.graph is twin_graph:
                signature.outputs = {alias: replaced.get(port, port) for alias, port in signature.outputs.items()}
    for tensor in plan.split:
        _split_output(result, tensor_map[tensor])
    return Rewritten(result, operators)


def _split_output(model: Model, whole: Tensor) -> None:
    """Its concatenation already reads each part as the port is to be."""
    graph = next(graph for graph in model.graphs if whole in graph.outputs)
    join, position = graph.producers()[whole], graph.outputs.index(whole)
    graph.operators.remove(join)
    graph.outputs[position : position + 1] = join.operands
    graph.tidy()
    for number, part in enumerate(join.operands):
        part.name = part_name(whole.name, number)
    for signature in model.signatures:
        ports: dict[str, Tensor] = {}
        for alias, port in signature.outputs.items():
            parts = {part_name(alias, number): part for number, part in enumerate(join.operands)}
            ports |= parts if port is whole else {alias: port}
        signature.outputs = ports


class _GraphRewriter:
    def __init__(self, plan: Plan, target: Target) -> None:
        self._plan, self._target = plan, target
        self._operators: list[Operator] = []
        self._converted: dict[tuple[object, Encoding], Tensor] = {}
        self._own_constants: dict[Tensor, Tensor] = {}
        self._names: Counter[str] = Counter()

    def rewrite(self, graph: Graph, twin: Graph) -> None:
        for op, twin_op in zip(graph.operators, twin.operators, strict=True):
            self._rewrite_operator(op, twin_op)
        for position, (tensor, written) in enumerate(zip(graph.outputs, list(twin.outputs), strict=True)):
            port = twin.outputs[position] = self._in_encoding(
                written, self._plan.reads.get((graph, position), Encoding.of(tensor))
            )
            if port is not written and written not in twin.inputs and written.name == tensor.name:
                # Callers know outputs by name.
                port.name, written.name = tensor.name, self._unused_name(f"{tensor.name}/{written.dtype}")
        twin.operators = self._operators
        guard_shared_buffers(twin)
        twin.tidy()

    def _rewrite_operator(self, op: Operator, twin: Operator) -> None:
        plan, precision = self._plan, self._plan.precision_of(op)
        for position, (tensor, current) in enumerate(zip(op.inputs, twin.inputs, strict=True)):
            if (op, position) in plan.constants:
                twin.inputs[position] = self._constant(plan.constants[op, position], precision)
            elif tensor and current and tensor.dtype == "float32":
                current = self._in_encoding(current, plan.reads.get((op, position), FLOAT))
                lowest = plan.lowest_codes.get((op, position))
                twin.inputs[position] = current if lowest is None else self._at_least(current, lowest)
        if precision in STATIC:
            _adapt_to_integers(twin, precision)
        elif precision == "dynamic" and has_trait(op, Trait.ASYMMETRIC_INPUTS):
            twin.options["asymmetric_quantize_inputs"] = True
        self._emit(twin)

    def _emit(self, op: Operator) -> None:
        op.version = required_version(op)
        self._operators.append(op)

    def _constant(self, planned: Tensor, precision: str) -> Tensor:
        """Plans share constants between graphs, but each graph needs a tensor of its own."""
        stored = self._own_constants.setdefault(planned, planned.replace())
        if precision not in ("weight-only", "float16") or stored.dtype == "float32":  # a corrected bias
            return stored
        if (stored, FLOAT) not in self._converted:
            self._converted[stored, FLOAT] = self._convert(stored, FLOAT)
        return self._converted[stored, FLOAT]

    def _in_encoding(self, tensor: Tensor, encoding: Encoding) -> Tensor:
        if Encoding.of(tensor) == encoding:
            return tensor
        if (tensor, encoding) not in self._converted:
            if tensor.is_constant and encoding.quantization:
                converted = weights.quantized_constant(tensor, encoding.dtype, encoding.quantization, is_weights=False)
            elif tensor.dtype == "int16" and 0 < encoding.scale < Encoding.of(tensor).scale / _MAX_RESCALING:
                finer = Encoding("int16", 2 * Encoding.of(tensor).scale / _MAX_RESCALING)
                converted = self._in_encoding(self._in_encoding(tensor, finer), encoding)
            elif FLOAT in (encoding, Encoding.of(tensor)) or self._target.can_convert(tensor.dtype, encoding.dtype):
                converted = self._convert(tensor, encoding)
            else:
                converted = self._convert(self._in_encoding(tensor, FLOAT), encoding)
            self._converted[tensor, encoding] = converted
        return self._converted[tensor, encoding]

    def _convert(self, tensor: Tensor, encoding: Encoding) -> Tensor:
        name = self._unused_name(f"{tensor.name}/{encoding.dtype}")
        output = tensor.replace(
            name=name, dtype=encoding.dtype, quantization=encoding.quantization, data=None, is_variable=False
        )
        self._emit(Operator("DEQUANTIZE" if encoding == FLOAT else "QUANTIZE", [tensor], [output]))
        return output

    def _unused_name(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name]}"

    def _at_least(self, tensor: Tensor, code: int) -> Tensor:
        assert tensor.quantization is not None
        floor = weights.with_codes(
            Tensor(f"{tensor.name}/lowest", ()), np.array(code), tensor.dtype, tensor.quantization
        )
        output = tensor.replace(name=f"{tensor.name}/safe", data=None)
        self._emit(Operator("MAXIMUM", [tensor, floor], [output]))
        return output


def _adapt_to_integers(op: Operator, dtype: str) -> None:
    op.options.pop("asymmetric_quantize_inputs", None)
    op.options.pop("quantized_bias_type", None)
    if op.kind == "DEQUANTIZE":  # of a partly quantized model; both of its sides are integer now
        op.kind, op.version, op.options, op.extras = "QUANTIZE", 1, {}, {}
    elif op.kind in ("ADD", "SUB") and dtype == "int16":
        op.options["pot_scale_int16"] = False
    elif op.kind == lstm.KIND:
        op.intermediates = lstm.intermediates(op)
