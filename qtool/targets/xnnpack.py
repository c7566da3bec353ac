"""What XNNPACK, LiteRT's default delegate, takes, and what each operator costs with and without it.

The tests hold each claim against the real delegate. The costs are rounded from `python -m benchmarks.operators` on
one AVX-512 core. Where a delegated integer kernel was the slower there, as DEPTHWISE_CONV_2D is, it counts as equal
to float, since on Arm it is not slower.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from qtool.model import Operator, Tensor
from qtool.operators import Trait, has_trait, record_of
from qtool.targets.costs import Costs, Kernel
from qtool.targets.kernels import kernel_table

DELEGATED = kernel_table(
    {
        "float32 int8 uint8 dynamic": "BATCH_MATMUL CONV_2D FULLY_CONNECTED TRANSPOSE_CONV",
        "float32 int8 uint8": """
            ADD CONCATENATION DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN MUL PAD
            QUANTIZE REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR SLICE SPACE_TO_DEPTH SPLIT STRIDED_SLICE SUB SUM TANH
            TRANSPOSE
        """,
        "float32 int8": "ELU",
        "float32": """
            ABS AVERAGE_POOL_2D CEIL COS DIV EXP FLOOR GELU HARD_SWISH LOG MAXIMUM MINIMUM NEG PRELU RELU RELU6
            RELU_N1_TO_1 ROUND RSQRT SIN SOFTMAX SQRT SQUARE SQUARED_DIFFERENCE
        """,
    }
)
_MOST_CONCATENATED = 5
_BLOCK = 32  # int4 blocks are multiples of this


class _Rate(NamedTuple):
    """Nanoseconds."""

    product: float
    output: float
    weight: float  # fetching it, which is all that matters for a single row


# For operators that multiply matrices.
_RATES = {
    "float32": _Rate(0.017, 0.2, 0.12),
    "int8": _Rate(0.005, 0.2, 0.01),
    "dynamic": _Rate(0.005, 0.25, 0.01),
    "dynamic convolution": _Rate(0.005, 1.5, 0.01),
    "depthwise": _Rate(0.03, 0.15, 0.0),
    "undelegated int4": _Rate(0.02, 0.5, 0.3),  # LiteRT unpacks it on each run, for a kernel that is as fast as float
}
_SLOW_PRODUCT = {"float32": 0.09, "dynamic": 0.3, "int8": 0.3, "int16": 0.6}
_SLOW_DEPTHWISE = {"float32": 0.25, "dynamic": 0.4, "int8": 0.4, "int16": 3.5}

# Nanoseconds for each value, for all other operators.
_FLOAT, _INTEGER, _CONVERSION = 0.2, 0.15, 0.15
_FLOAT_CURVES = {
    "SOFTMAX": 0.4,
    "GELU": 0.35,
    "EXP": 0.3,
    "LOG": 0.3,
    "LOGISTIC": 1.0,
    "LOG_SOFTMAX": 2.0,
    "L2_NORMALIZATION": 1.0,
}
_SLOW_INTEGER = 4.0  # LiteRT's own kernels rescale one value at a time
_SLOW_INTEGERS = {
    **dict.fromkeys(("GELU", "EXP", "LOG"), 0.45),  # from a table
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), _INTEGER),
    **dict.fromkeys(("HARD_SWISH", "PRELU"), 8.0),
    **dict.fromkeys(("LEAKY_RELU", "SQUARED_DIFFERENCE"), 12.0),
    "AVERAGE_POOL_2D": 4.0,
    "DIV": 40.0,
    "LOG_SOFTMAX": 2.0,
    "RSQRT": 70.0,
    "SOFTMAX": 3.0,
}


class Xnnpack(Costs):
    delegate = "XNNPACK"

    def is_delegated(self, kernel: Kernel) -> bool:
        op, precision, weights = kernel
        computes_in = "float32" if precision == "weight-only" else precision
        if computes_in not in DELEGATED.get(op.kind, ()) or not _takes_operands(op, computes_in):
            return False
        if weights and weights.dtype in ("int4", "int2"):
            is_dense = op.kind == "FULLY_CONNECTED" and precision != "weight-only"
            return is_dense and op.operand(1).shape[-1] % 2 == 0 and weights.block_size % _BLOCK == 0
        return True

    def nanoseconds(self, kernel: Kernel) -> float:
        op, is_fast = kernel.op, self.is_delegated(kernel)
        precision = {"weight-only": "float32", "uint8": "int8"}.get(kernel.precision, kernel.precision)
        if has_trait(op, Trait.CONVERTS):
            return self.conversion(op.outputs[0], "int8" if is_fast else "int16")
        if products := _products(op):
            return _multiplying(kernel._replace(precision=precision), products, is_fast)
        if has_trait(op, Trait.RESHAPES) or op.kind == "SHAPE" or not op.outputs:
            return 0.0
        only_moves = record_of(op).scale_rule == "same" and op.kind not in _SLOW_INTEGERS
        values = max(tensor.size for tensor in (op.outputs if only_moves else op.outputs + op.operands))
        if precision in ("float32", "dynamic"):
            return values * _FLOAT_CURVES.get(op.kind, _FLOAT)
        return values * (_INTEGER if is_fast or only_moves else _SLOW_INTEGERS.get(op.kind, _SLOW_INTEGER))

    def conversion(self, tensor: Tensor, dtype: str) -> float:
        return tensor.size * (_SLOW_INTEGERS["EXP"] if dtype == "int16" else _CONVERSION)


def _takes_operands(op: Operator, precision: str) -> bool:
    data = [op.operand(position) for position in record_of(op).data_inputs(op)]
    if any(tensor.dtype != "float32" and not tensor.quantization for tensor in data + op.outputs):
        return False  # indices and the like
    if op.activation != "NONE" and not has_trait(op.activation, Trait.FUSIBLE):
        return False
    settings = [tensor for tensor in op.operands if tensor.dtype in ("int32", "int64") and not tensor.quantization]
    if not all(tensor.is_constant for tensor in settings):
        return False
    match op.kind:
        case "BATCH_MATMUL" if precision in ("int8", "uint8"):
            # Weights are symmetric. An activation hardly ever is.
            right = op.operand(1)
            return not right.quantization.zero_point.any() if right.quantization else right.is_constant
        case "CONCATENATION":
            return 2 <= len(op.inputs) <= _MOST_CONCATENATED
        case "SPLIT":
            return 2 <= len(op.outputs) <= 4
        case "STRIDED_SLICE":
            masks = ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
            return not any(map(op.options.get, masks)) and bool((op.operand(3).array() == 1).all())
        case "SOFTMAX":
            return bool(op.options.get("beta") == 1)
        case "LEAKY_RELU":
            return bool(abs(op.options.get("alpha", 0)) >= (1e-30 if precision == "float32" else 1 / 256))
        case "QUANTIZE" | "DEQUANTIZE":
            return len({tensor.dtype for tensor in data + op.outputs} - {"float32"}) == 1
    return True


def _products(op: Operator) -> int:
    record = record_of(op)
    if record.matrices:  # each is applied once a step
        rows = math.prod(op.operand(0).shape[:-1])
        return rows * sum(tensor.size for tensor in map(op.input, record.matrices) if tensor)
    if op.kind == "BATCH_MATMUL":
        inner = op.operand(0).shape[-2 if op.options.get("adj_x") else -1 :][:1]
        return op.outputs[0].size * math.prod(inner)
    if not (record.is_layer and record.weights and op.operand(1).shape and op.operand(1).size):
        return 0
    weights = op.operand(1)
    if op.kind == "TRANSPOSE_CONV":
        return op.operand(2).size * weights.size // weights.shape[-1]
    return op.outputs[0].size * weights.size // weights.shape[record.weights.axis(op)]


def _multiplying(kernel: Kernel, products: int, is_fast: bool) -> float:
    op, precision, weights = kernel
    is_depthwise = op.kind == "DEPTHWISE_CONV_2D"
    if record_of(op).matrices:  # never delegated, but LiteRT's own kernels for these are no slower than float
        return products * _SLOW_PRODUCT["float32"]
    if is_fast:
        is_dynamic_convolution = precision == "dynamic" and "CONV" in op.kind
        rate = _RATES["depthwise" if is_depthwise else "dynamic convolution" if is_dynamic_convolution else precision]
    elif is_depthwise:
        return products * _SLOW_DEPTHWISE.get(precision, 1)
    elif weights and weights.dtype == "int4" and precision in ("int8", "dynamic"):
        rate = _RATES["undelegated int4"]
    else:
        return products * _SLOW_PRODUCT.get(precision, 1)
    return products * rate.product + op.outputs[0].size * rate.output + op.operand(1).size * rate.weight


XNNPACK = Xnnpack()
