"""Samsung's ONE compiler, and its runtimes onert and onert-micro."""

from __future__ import annotations

import math
from typing import ClassVar

from qtool.errors import UsageError
from qtool.model import Operator
from qtool.operators import COMPARISONS
from qtool.targets.target import Target
from qtool.targets.weight_forms import FormTable

# ONE's own quantizer ties the scales of these alone; its other kernels rescale.
_COPYING_KINDS = ("RESHAPE", "TRANSPOSE", "GATHER", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK")

_ONERT_OTHER_KINDS = """
    CAST DEQUANTIZE FLOOR FLOOR_DIV FLOOR_MOD IF L2_POOL_2D LOGICAL_AND LOGICAL_NOT LOGICAL_OR ONE_HOT QUANTIZE RANGE
    RANK REDUCE_ALL REDUCE_ANY ROUND WHILE ZEROS_LIKE TFLite_Detection_PostProcess
"""
_ONERT_MICRO_OTHER_KINDS = """
    CAST CEIL CUMSUM DEQUANTIZE FLOOR FLOOR_DIV FLOOR_MOD L2_POOL_2D LOGICAL_AND LOGICAL_NOT LOGICAL_OR QUANTIZE ROUND
    WHILE ZEROS_LIKE
"""


class OneScheme(Target):
    format = "circle"
    scheme = "one"
    mode_with_data = "uint8"
    mode_without_data = "weight-only"
    granularity = "per-tensor"

    def fixed_output(self, op: Operator, dtype: str) -> tuple[float, int] | None:
        if op.kind == "SOFTMAX" and dtype != "int8":
            return (1 / 255 if dtype == "uint8" else 1 / 32767), 0
        return super().fixed_output(op, dtype)


class One(OneScheme):
    name = column = "one"
    title = "ONE"
    evidence = "read"
    modes = ("uint8", "int16", "weight-only", "float16")
    int4_modes = ("weight-only",)
    # The unsigned forms beside int16 activations are those that TICO writes.
    weight_forms: ClassVar[FormTable] = {
        "uint8": {"BATCH_MATMUL": "u8t", "GATHER": "u8t", "*": "u8c u8t u4c u4t"},
        "int16": {"BATCH_MATMUL": "16t", "GATHER": "16t", "*": "16c u4c u4t"},
        "weight-only": {"*": "8c 8t u8c u8t 4c 4t u4c u4t 16c 16t float16t"},
    }
    conversions: ClassVar = {
        "float32": ("uint8", "int16"),
        "float16": ("float32",),
        "uint8": ("float32", "uint8", "int16"),
        "int16": ("float32", "uint8", "int16"),
    }

    def tolerates(self, op: Operator, dtype: str) -> bool:
        return op.kind not in (*_COPYING_KINDS, "SOFTMAX", "LOGISTIC", "TANH")


class Onert(OneScheme):
    name = column = title = "onert"
    modes = ("uint8", "weight-only")
    wider_types = ("float32",)
    other_kinds = frozenset(_ONERT_OTHER_KINDS.split())
    weight_forms: ClassVar[FormTable] = {
        "uint8": {"CONV_2D": "u8c u8t", "DEPTHWISE_CONV_2D": "u8c u8t", "*": "u8t"},
        "int8": {"*": "8c 8t"},
        "dynamic": {"FULLY_CONNECTED": "8t", "*": "8c"},
        "weight-only": {"*": "8t u8t"},
    }
    conversions: ClassVar = {"float32": ("uint8",), "uint8": ("float32", "int8"), "int8": ("float32", "uint8")}

    def validate(
        self, mode: str, weights: str, block_size: int, granularity: str, input_type: str, output_type: str
    ) -> None:
        super().validate(mode, weights, block_size, granularity, input_type, output_type)
        if granularity == "per-channel":
            raise UsageError(
                "onert computes FULLY_CONNECTED and DEQUANTIZE wrongly per channel. Use --granularity per-tensor."
            )

    def tolerates(self, op: Operator, dtype: str) -> bool:
        return op.kind in ("CONCATENATION", "LOGISTIC", "TANH") and dtype == "uint8"

    def operand_fault(self, op: Operator, precision: str) -> str | None:
        shape = op.operands[0].shape if op.operands else ()
        match op.kind:
            case "CONV_2D" if shape[-1:] != op.operand(1).shape[-1:]:
                return "onert computes a grouped CONV_2D wrongly"
            case "MEAN" if len(shape) == 4 and not op.options.get("keep_dims") and not _over_image(op):
                return "onert needs keep_dims for a MEAN of four axes, unless it is over height and width"
            case "RESIZE_BILINEAR" if precision == "int8" and op.options.get("half_pixel_centers"):
                return "onert computes RESIZE_BILINEAR with half_pixel_centers wrongly in int8"
            case "RMS_NORM" if len(shape) not in (3, 4) or len(op.operand(1).shape) != 1:
                return "onert runs RMS_NORM only on three or four axes, with a gamma of one axis"
            case "ROPE" if math.prod(op.operand(1).shape[:-1]) > 1:
                return "onert applies the first row of ROPE's tables to every position"
            case "RESHAPE" if op.input(1) is None:
                return "onert needs the new shape of a RESHAPE as an operand"
            case "PAD" | "PADV2" if len(shape) > 4:
                return "onert pads at most four axes"
        if op.kind in COMPARISONS and len(op.outputs[0].shape) > 4 and shape != op.operand(1).shape:
            return f"onert broadcasts {op.kind} wrongly over more than four axes"
        if op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D") and op.activation in ("TANH", "SIGN_BIT"):
            return f"onert has no fused {op.activation}"
        return None


def _over_image(op: Operator) -> bool:
    axes = op.operand(1)
    return not axes.is_constant or set(axes.array().ravel() % 4) == {1, 2}


class OnertMicro(Target):
    name = title = "onert-micro"
    column = "onert_micro"
    evidence = "read"
    format = "circle"
    integer_io = True
    wider_types = ("float32",)
    modes = ("int8",)
    other_kinds = frozenset(_ONERT_MICRO_OTHER_KINDS.split())
    weight_forms: ClassVar[FormTable] = {
        "int8": {"CONV_2D": "8c", "DEPTHWISE_CONV_2D": "8c", "*": "8t"},
        "dynamic": {"*": "8t"},
        "weight-only": {"*": "8t"},
    }
    conversions: ClassVar = {"float32": ("int8",), "int8": ("float32",)}
