"""A float model that rounds where a quantized one does, for schemes that LiteRT has no kernels for."""

from __future__ import annotations

from qtool.model import Graph, Model, Operator, Tensor, constant
from qtool.transforms.canonicalize.fold_constants import dequantized

_ROUNDED_TYPES = ("int8", "uint8", "int16")


def simulated(model: Model) -> Model:
    """Tensors keep their positions, and hold real values. Accumulators are not modelled, so codes can be off by one."""
    twin = model.copy()
    for graph in twin.graphs:
        _simulate(graph)
    return twin


def _simulate(graph: Graph) -> None:
    codes: dict[Tensor, Tensor] = {}
    for tensor in graph.tensors:
        if tensor.is_constant and (tensor.quantization or tensor.dtype == "float16"):
            vars(tensor).update(vars(dequantized(tensor)))
        elif tensor.quantization and "int" in tensor.dtype:
            if tensor.dtype in _ROUNDED_TYPES:
                codes[tensor] = tensor.replace(name=f"{tensor.name}/codes")
            tensor.dtype, tensor.quantization = "float32", None

    def rounded_into(tensor: Tensor, operators: list[Operator]) -> Tensor:
        if tensor not in codes:
            return tensor
        exact = tensor.replace(name=f"{tensor.name}/exact")
        operators += [Operator("QUANTIZE", [exact], [codes[tensor]]), Operator("DEQUANTIZE", [codes[tensor]], [tensor])]
        return exact

    operators: list[Operator] = []
    graph.inputs = [rounded_into(tensor, operators) for tensor in graph.inputs]
    for op in graph.operators:
        if op.kind in ("QUANTIZE", "DEQUANTIZE"):
            op = Operator("MUL", [op.operand(0), constant("one", 1)], op.outputs)
        op.options.pop("quantized_bias_type", None)
        op.intermediates = []
        operators.append(op)
        op.outputs = [rounded_into(tensor, operators) for tensor in op.outputs]
    graph.operators = operators
    graph.list_new_tensors()
