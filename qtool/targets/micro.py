"""TFLite Micro."""

from __future__ import annotations

from typing import ClassVar

from qtool.model import Operator
from qtool.operators import ScaleRule
from qtool.targets.litert import TFLiteKernels
from qtool.targets.target import Bounds
from qtool.targets.weight_forms import FormTable

_OTHER_KINDS = """
    BROADCAST_ARGS CALL_ONCE CAST CEIL CUMSUM DEQUANTIZE FLOOR FLOOR_DIV FLOOR_MOD IF L2_POOL_2D LOGICAL_AND
    LOGICAL_NOT LOGICAL_OR QUANTIZE REDUCE_ALL ROUND VAR_HANDLE WHILE ZEROS_LIKE
    BasicClassifier CIRCULAR_BUFFER TFLM_DECODE TFLite_Detection_PostProcess SignalDelay SignalEnergy
    SignalFftAutoScale SignalFilterBank SignalFilterBankLog SignalFilterBankSpectralSubtraction
    SignalFilterBankSquareRoot SignalFramer SignalIrfft SignalOverlapAdd SignalPCAN SignalRfft SignalStacker
    SignalWindow
"""
_MOST_CONCATENATED = 10
_HIGHEST_TRANSPOSED_RANK = 5


class TFLiteMicro(TFLiteKernels):
    name = "tflite-micro"
    title = "TFLite Micro"
    column = "micro"
    integer_io = True
    modes: tuple[str, ...] = ("int8", "int16")
    int4_modes: tuple[str, ...] = ("int8",)
    other_kinds = frozenset(_OTHER_KINDS.split())
    weight_forms: ClassVar[FormTable] = {
        "int8": {
            "CONV_2D": "8c 8t 4c 4t",
            "DEPTHWISE_CONV_2D": "8c 8t 4c 4t",
            "FULLY_CONNECTED": "8c 8t 4t",
            "TRANSPOSE_CONV": "8c 8t",
            "*": "8t",
        },
        "int16": {"BATCH_MATMUL": "16t", "UNIDIRECTIONAL_SEQUENCE_LSTM": "8t", "*": "8c 8t"},
        "dynamic": {"*": "8t"},
        "weight-only": {"*": "8t u8t 16t"},
    }
    conversions: ClassVar = {
        "float32": ("int8", "int16"),
        "int8": ("float32", "int8", "uint8", "int16", "int32"),
        "uint8": ("float32", "int8"),
        "int16": ("float32", "int8", "int16", "int32"),
        "int32": ("int8", "int16"),
    }

    def scale_rule(self, op: Operator, dtype: str) -> ScaleRule:
        return "same" if op.kind == "RELU6" else super().scale_rule(op, dtype)  # its kernel only clamps

    def operand_fault(self, op: Operator, precision: str) -> str | None:
        second = op.input(1)
        match op.kind:
            case "CONCATENATION" if len(op.inputs) > _MOST_CONCATENATED:
                return f"TFLite Micro concatenates at most {_MOST_CONCATENATED} tensors"
            case "TRANSPOSE" if len(op.operand(0).shape) > _HIGHEST_TRANSPOSED_RANK:
                return f"TFLite Micro transposes at most {_HIGHEST_TRANSPOSED_RANK} axes"
            case "GATHER" | "GATHER_ND" if second and second.dtype != "int32":
                return f"TFLite Micro needs int32 indices for {op.kind}"
            case "FULLY_CONNECTED" if precision == "int16" and second and not second.is_constant:
                return "TFLite Micro has no int16 FULLY_CONNECTED for weights that are computed"
            case "SPACE_TO_BATCH_ND" if precision != "float32" and _pads(op):
                return "TFLite Micro pads SPACE_TO_BATCH_ND with the code 0 instead of the zero point"
        return None

    def value_fault(self, op: Operator, dtype: str, bounds: Bounds | None) -> str | None:
        if op.kind == "SOFTMAX" and dtype == "int8" and bounds:
            low, high = bounds(op.operand(0))
            if (max(high, 0) - min(low, 0)) / 255 * op.options.get("beta", 0.0) <= 2**-26:
                return "TFLite Micro aborts on an int8 SOFTMAX whose input scale times beta is under 2^-26"
        return super().value_fault(op, dtype, bounds)


def _pads(op: Operator) -> bool:
    paddings = op.operand(2)
    return not paddings.is_constant or bool(paddings.array().any())
