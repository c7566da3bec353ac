"""Functions of one value: writes a formula as operators, and computes such operators in float64."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qtool.model import Array, Operator, Tensor, constant
from qtool.operators.pointwise import applied, can_apply

_MOST_PARAMETERS = 1 << 13  # more than one for each channel is a mask or a table


def is_pointwise(op: Operator) -> bool:
    """Whether `computed` knows it, and it keeps its input's shape."""
    if not all(map(can_apply, {op.kind, op.activation} - {"NONE"})):
        return False
    result = op.outputs[0]
    return result.dtype in ("float32", "bool") and all(
        _is_parameter(tensor) if tensor.is_constant else tensor.declared_shape == result.declared_shape
        for tensor in op.operands
    )


def _is_parameter(tensor: Tensor) -> bool:
    return tensor.dtype == "float32" and tensor.size > 0 and _compact(tensor.array()).size <= _MOST_PARAMETERS


def _compact(values: Array) -> Array:
    return values.reshape(-1)[0] if values.size == 1 or values.min() == values.max() else values


def computed(operators: Sequence[Operator], source: Tensor, points: Array) -> dict[Tensor, Array]:
    """Each tensor's values. Axis 0 runs over the points, and the others broadcast against the source."""
    values = {source: np.reshape(points, (-1,) + (1,) * len(source.shape)).astype(np.float64)}
    with np.errstate(all="ignore"):
        for op in operators:
            operands = [_compact(t.array()).astype(np.float64) if t.is_constant else values[t] for t in op.operands]
            options = {name: op.options[name] for name in ("alpha", "approximate") if name in op.options}
            result = applied(op.kind, *operands, **options)
            values[op.outputs[0]] = result if op.activation == "NONE" else applied(op.activation, result)
    return values


def written(formula: str, parameters: Mapping[str, Array], source: Tensor, result: Tensor) -> list[Operator]:
    """A formula is a Python expression of x and the parameters, which calls operators by kind."""
    names: dict[str, Any] = {**parameters, "x": source}
    operators: list[Operator] = []

    def step(kind: str, *operands: Any, **options: Any) -> Any:
        if not any(isinstance(operand, Tensor) for operand in operands):
            return applied(kind, *operands)
        if kind == "MUL" and not isinstance(operands[0], Tensor):
            return operands[1] if np.allclose(operands[0], 1, rtol=1e-6) else step(kind, *operands[::-1])
        name = f"{result.name}/{kind.lower()}_{len(operators)}"
        inputs = [each if isinstance(each, Tensor) else _parameter(name, each, kind, source) for each in operands]
        operators.append(Operator(kind, list(inputs), [result.replace(name=name, origin=None)], options))
        return operators[-1].outputs[0]

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(number):
                return number
            case ast.Name(name):
                return names[name]
            case ast.NamedExpr(ast.Name(name), inner):
                return names.setdefault(name, value(inner))
            case ast.UnaryOp(ast.USub(), inner):
                return step("MUL", -1, value(inner))
            case ast.BinOp(left, sign, right):
                return step(type(sign).__name__[:3].upper(), value(left), value(right))  # Add, Sub, Mult or Div
            case ast.Call(ast.Name(kind), operands, keywords):
                options = {str(each.arg): np.ravel(value(each.value))[0].item() for each in keywords}
                return step(kind, *map(value, operands), **options)
        raise SyntaxError(formula)

    with np.errstate(all="ignore"):
        value(_parsed(formula))
    operators[-1].outputs = [result]
    return operators


@functools.cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def _parameter(name: str, values: Any, kind: str, source: Tensor) -> Tensor:
    values = _compact(np.asarray(values))
    if kind == "PRELU":  # converters write slopes without the batch axis
        shape = values.shape or (1,) * len(source.shape)
        values = values.reshape(shape[1:] if len(shape) > 1 and shape[0] == 1 else shape)
    return constant(f"{name}/parameter", values)
