"""XNNPACK's float16 arithmetic on Arm: the metadata that asks for it, and a simulation for every other CPU."""

from __future__ import annotations

import numpy as np

from qtool.model import Array, ArrayBuffer, Graph, Model, Operator, Tensor, constant
from qtool.operators import record_of
from qtool.targets.costs import Kernel, kernels_of
from qtool.targets.rates import work_of
from qtool.targets.xnnpack import XNNPACK

_KEY, _FLOAT16 = "reduced_precision_support", b"fp16accfp16"
_SMALLEST_NORMAL = 2.0**-14  # XNNPACK has the core take anything smaller for zero
_ROUNDING_VARIANCE = 0.18 * 2.0**-22  # of one rounding to 11 bits, over the square of the value
_TINY = 1e-30  # keeps a step above zero


def arithmetic_of(model: Model) -> str:
    asked = model.metadata.get(_KEY, b"")
    return "float16" if asked.startswith(b"fp16") and asked.endswith(b"accfp16") else "float32"


def set_arithmetic(model: Model, arithmetic: str) -> None:
    if arithmetic == "float16":
        model.metadata[_KEY] = _FLOAT16
    elif arithmetic_of(model) == "float16":
        del model.metadata[_KEY]


def simulated_in_float16(model: Model) -> Model:
    """A float32 model that loses about as much. Tensors keep their positions.

    All that XNNPACK takes is rounded, though some releases keep a part of it in float32.
    """
    twin = model.copy()
    set_arithmetic(twin, "float32")
    for graph in twin.graphs:
        _Simulation(graph).run()
    return twin


class _Simulation:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._operators: list[Operator] = []
        self._rounded: dict[Tensor, Tensor] = {}
        self._kernels = {kernel.op: kernel for kernel in kernels_of(graph)}

    def run(self) -> None:
        for op in self._graph.operators:
            if op.kind == "DEQUANTIZE" and op.operand(0).is_constant:
                op.outputs[0].data = ArrayBuffer(op.operand(0).real().astype(np.float32))
            elif op in self._kernels and XNNPACK.is_delegated(self._kernels[op]):
                self._add_in_float16(self._kernels[op])
            else:
                self._operators.append(op)
        self._graph.operators = self._operators
        self._graph.list_new_tensors()

    def _add_in_float16(self, kernel: Kernel) -> None:
        op, work = kernel.op, work_of(kernel.op)
        op.inputs = [tensor and self._operand(tensor) for tensor in op.inputs]
        if op.kind == "QUANTIZE" and op.operand(0).dtype == "float32":
            op.inputs = [self._add("MUL", op.operand(0), _scale_error(op.outputs[0], -1))]
        self._operators.append(op)
        self._rounded |= {tensor: tensor for tensor in op.outputs}
        if work is None or work.names[-1] == "movement" or op.outputs[0].dtype != "float32":
            return
        result, exact = op.outputs[0], self._like(op.outputs[0])
        op.outputs = [exact]
        if work.names[-1] == "layer" and kernel.precision != "dynamic":  # which sums integers
            exact = self._with_errors_of_sums(op, work.taps * work.depth)
        elif op.kind == "DEQUANTIZE":
            exact = self._add("MUL", exact, _scale_error(op.operand(0), 1))
        self._round(exact)
        self._operators[-1].outputs = [result]

    def _operand(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == "float32" and tensor not in self._rounded:
            is_constant = tensor.is_constant
            self._rounded[tensor] = (
                constant(tensor.name, _in_float16(tensor.real())) if is_constant else self._round(tensor)
            )
        return self._rounded.get(tensor, tensor)

    def _round(self, tensor: Tensor) -> Tensor:
        rounded = self._add("CAST", self._add("CAST", tensor, dtype="float16"))
        is_normal = self._add("FLOOR", self._add("MUL", self._add("ABS", tensor), 1 / _SMALLEST_NORMAL))
        return self._add("MUL", rounded, self._add("MINIMUM", is_normal, 1))

    def _with_errors_of_sums(self, op: Operator, terms: float) -> Tensor:
        """A sum is rounded after each term, on its way from the bias b to the result y.

        The mean square of those partial sums is about (b^2 + y^2) / 3 + (the sum of the terms' squares) / 6. One
        rounding to a step with the variance of them all stands in for them.
        """
        result, role = op.outputs[0], record_of(op).weights
        squares = [
            self._square(tensor, 2 if role and position == role.bias else 1) if tensor else None
            for position, tensor in enumerate(op.inputs)
        ]
        options = {name: value for name, value in op.options.items() if name != "fused_activation_function"}
        self._operators.append(op.replace(inputs=squares, outputs=[summed := self._like(result)], options=options))
        sixfold = self._add("ADD", summed, self._add("MUL", self._add("SQUARE", result), 2))
        variance = self._add("MUL", sixfold, terms * _ROUNDING_VARIANCE / 6)
        step = self._add("SQRT", self._add("ADD", self._add("MUL", variance, 12), _TINY))
        return self._add("MUL", self._add("ROUND", self._add("DIV", result, step)), step)

    def _square(self, tensor: Tensor, factor: float) -> Tensor:
        if tensor.dtype != "float32":
            return tensor
        if tensor.is_constant:
            return constant(f"{tensor.name}/square", factor * np.square(tensor.real()))
        return self._add("SQUARE", tensor)

    def _add(self, kind: str, first: Tensor, *others: Tensor | float, dtype: str = "float32") -> Tensor:
        operands = [each if isinstance(each, Tensor) else constant("factor", each) for each in others]
        self._operators.append(Operator(kind, [first, *operands], [result := self._like(first, dtype)]))
        return result

    def _like(self, tensor: Tensor, dtype: str = "float32") -> Tensor:
        return tensor.replace(name=f"float16/{len(self._operators)}", dtype=dtype, origin=None)


def _scale_error(codes: Tensor, power: int) -> float:
    """A conversion multiplies by this power of the scale, which it holds in float16 too."""
    factor = codes.quantization.scale[:1] ** power if codes.quantization else np.ones(1)
    return float((_in_float16(factor) / factor)[0])


def _in_float16(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.where(np.abs(values) < _SMALLEST_NORMAL, 0, values.astype(np.float16)).astype(np.float32)
