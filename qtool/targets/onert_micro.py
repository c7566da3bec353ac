"""onert-micro, the runtime of Samsung's ONE for microcontrollers."""

from __future__ import annotations

from typing import ClassVar

from qtool.targets.kernels import kernel_table
from qtool.targets.target import Target
from qtool.targets.weight_forms import FormTable

_KERNELS = kernel_table(
    {
        "float32 int8 dynamic": "FULLY_CONNECTED",
        "float32 int8": """
            ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D MAX_POOL_2D MUL PAD RESHAPE RSQRT SHAPE SOFTMAX
            STRIDED_SLICE SUB SVDF
        """,
        "float32": """
            ABS ADD_N ARG_MAX ARG_MIN BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_TO CAST CEIL COS CUMSUM DEQUANTIZE DIV
            ELU EQUAL EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD GATHER GATHER_ND GREATER GREATER_EQUAL GRU
            L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC
            LOG_SOFTMAX MAXIMUM MEAN MINIMUM NEG NOT_EQUAL PACK QUANTIZE REDUCE_MAX REDUCE_PROD RELU RELU6 ROUND SIN
            SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SUM TANH TRANSPOSE
            TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK WHILE ZEROS_LIKE
        """,
    }
)


class OnertMicro(Target):
    name = title = "onert-micro"
    evidence = "read"
    format = "circle"
    reads_offset_buffers = False
    static_memory = True
    integer_io = True
    wider_types = ("float32",)
    modes = ("int8",)
    kernels = _KERNELS
    miscomputed: ClassVar = {"LOGISTIC": ("int8",), "MEAN": ("int8",)}
    weight_forms: ClassVar[FormTable] = {
        "int8": {"CONV_2D": "8c", "DEPTHWISE_CONV_2D": "8c", "*": "8t"},
        "dynamic": {"*": "8t"},
        "weight-only": {"*": "8t"},
    }
    conversions: ClassVar = {"float32": ("int8",), "int8": ("float32",)}


ONERT_MICRO = OnertMicro()
