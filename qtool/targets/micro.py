"""TFLite Micro. A model must be right both on its reference kernels and on CMSIS-NN's, which a Cortex-M runs."""

from __future__ import annotations

from typing import ClassVar

from qtool.model import Model, Operator
from qtool.runtime import runtimes
from qtool.targets.arena import estimate_arena
from qtool.targets.capabilities import Bounds
from qtool.targets.kernels import kernel_table
from qtool.targets.micro_quirks import QUIRKS, misreads_int4
from qtool.targets.target import ArenaReport
from qtool.targets.tflite_kernels import TFLiteKernels
from qtool.targets.weight_schemes import FormTable
from qtool.transforms.reach_signatures import reach_signatures, unreachable_signatures

_KERNELS = kernel_table(
    {
        "float32 int8 int16 uint8": "BROADCAST_TO RESHAPE REVERSE_V2 SHAPE SQUEEZE",
        "float32 int8 dynamic": "EMBEDDING_LOOKUP",
        "float32 int8 int16": """
            ABS ADD ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D
            DYNAMIC_UPDATE_SLICE EXPAND_DIMS FULLY_CONNECTED LEAKY_RELU LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MUL
            PACK PAD PADV2 PRELU READ_VARIABLE RELU RELU6 RESIZE_NEAREST_NEIGHBOR RSQRT SELECT_V2 SLICE SOFTMAX SPLIT
            SPLIT_V SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM
            UNPACK
        """,
        "float32 int8": """
            ARG_MAX ARG_MIN BATCH_TO_SPACE_ND DEPTH_TO_SPACE DIV ELU EQUAL FILL GATHER GATHER_ND GREATER GREATER_EQUAL
            HARD_SWISH L2_NORMALIZATION LESS LESS_EQUAL LOG_SOFTMAX MIRROR_PAD NOT_EQUAL REDUCE_MAX REDUCE_MIN
            RESIZE_BILINEAR SPACE_TO_BATCH_ND SPACE_TO_DEPTH SVDF
        """,
        "float32": """
            ADD_N BROADCAST_ARGS CALL_ONCE CAST CEIL CIRCULAR_BUFFER COS CUMSUM DEQUANTIZE EXP FLOOR FLOOR_DIV FLOOR_MOD
            IF L2_POOL_2D LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR NEG QUANTIZE REDUCE_ALL ROUND SIN SQRT SQUARE
            TFLM_DECODE VAR_HANDLE WHILE ZEROS_LIKE BasicClassifier SignalDelay SignalEnergy SignalFftAutoScale
            SignalFilterBank SignalFilterBankLog SignalFilterBankSpectralSubtraction SignalFilterBankSquareRoot
            SignalFramer SignalIrfft SignalOverlapAdd SignalPCAN SignalRfft SignalStacker SignalWindow
            TFLite_Detection_PostProcess
        """,
    }
)


_FLAT_ROW = 512  # from this sum of the exponentials on, the kernel shifts by more than 31 bits


def _may_be_flat(softmax: Operator, bounds: Bounds) -> bool:
    """As attention over many tokens is for some input, and classes hardly ever are. A finished file does not tell."""
    result = softmax.outputs[0]
    if result.dtype != "float32" or (width := max(result.shape[-1:], default=1)) < _FLAT_ROW:
        return False
    rows, peak = result.size // width, bounds(result)[1]
    return rows >= width or peak < (0.5 if rows > 1 else 2 / _FLAT_ROW)


class TFLiteMicro(TFLiteKernels):
    name = "tflite-micro"
    title = "TFLite Micro"
    runtime = runtimes.TFLITE_MICRO
    reads_offset_buffers = False
    static_memory = True
    integer_io = True
    modes: tuple[str, ...] = ("int8", "int16")
    int4_modes: tuple[str, ...] = ("int8",)
    kernels = _KERNELS
    quirks = QUIRKS
    keeps_scale = (*TFLiteKernels.keeps_scale, "RELU6")  # its kernel only clamps
    miscomputed: ClassVar = {"GREATER": ("int16",), "UNIDIRECTIONAL_SEQUENCE_LSTM": ("dynamic",)}
    weight_schemes: ClassVar[FormTable] = {
        "int8": {
            "CONV_2D": "8c 8t 4c 4t",
            "DEPTHWISE_CONV_2D": "8c 8t 4c 4t",
            "FULLY_CONNECTED": "8c 8t 4t",
            "TRANSPOSE_CONV": "8c 8t",
            "*": "8t",
        },
        "int16": {"BATCH_MATMUL": "16t", "FULLY_CONNECTED": "8t", "UNIDIRECTIONAL_SEQUENCE_LSTM": "8t", "*": "8c 8t"},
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

    def accepted_forms(self, op: Operator, precision: str) -> list[str]:
        forms = super().accepted_forms(op, precision)
        return [code for code in forms if "4" not in code] if misreads_int4(op) else forms

    def value_fault(self, op: Operator, dtype: str, bounds: Bounds | None) -> str | None:
        if op.kind == "SOFTMAX" and dtype == "int8" and bounds:
            low, high = bounds(op.operand(0))
            if (max(high, 0) - min(low, 0)) / 255 * op.options.get("beta", 0.0) <= 2**-26:
                return "TFLite Micro aborts on an int8 SOFTMAX whose input scale times beta is under 2^-26"
            if _may_be_flat(op, bounds):
                return f"TFLite Micro aborts on an int8 SOFTMAX where {_FLAT_ROW} values of a row are about equal"
        return super().value_fault(op, dtype, bounds)

    def misreads_int32_bias(self, op: Operator) -> bool:
        return op.kind == "TRANSPOSE_CONV" or super().misreads_int32_bias(op)

    def finish(self, model: Model) -> list[str]:
        if not unreachable_signatures(model):
            return []
        reach_signatures(model)
        return [
            f"{self.title} calls only the first signature, and the others could crash it as it loads. So they stay "
            "behind an IF and a CALL_ONCE that never run. Register those two operators, or export one model for each."
        ]

    def arena(self, model: Model) -> ArenaReport:
        return estimate_arena(model)


TFLITE_MICRO = TFLiteMicro()
