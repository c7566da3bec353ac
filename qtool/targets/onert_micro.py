"""onert-micro, the runtime of Samsung's ONE for microcontrollers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

from qtool.model import Model, Operator
from qtool.targets import onert_micro_quirks
from qtool.targets.finding import Finding
from qtool.targets.kernels import kernel_table
from qtool.targets.target import Target
from qtool.targets.view import OperatorView
from qtool.targets.weight_schemes import FormTable

_KERNELS = kernel_table(
    {
        "float32 int8 dynamic": "FULLY_CONNECTED",
        "float32 int8": """
            ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D EXPAND_DIMS GATHER MAX_POOL_2D MUL PACK PAD
            REDUCE_MAX RESHAPE RSQRT SHAPE SOFTMAX SPACE_TO_DEPTH SPLIT STRIDED_SLICE SUB SUM SVDF TRANSPOSE UNPACK
        """,
        "float32": """
            ABS ADD_N ARG_MAX ARG_MIN BATCH_MATMUL BATCH_TO_SPACE_ND CAST CEIL COS DEQUANTIZE DIV ELU EQUAL EXP FILL
            FLOOR FLOOR_DIV FLOOR_MOD GATHER_ND GREATER GREATER_EQUAL GRU L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS
            LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MEAN MINIMUM NEG NOT_EQUAL
            QUANTIZE REDUCE_PROD RELU RELU6 ROUND SELECT_V2 SIN SLICE SPACE_TO_BATCH_ND SPLIT_V SQRT SQUARE
            SQUARED_DIFFERENCE TANH TRANSPOSE_CONV WHILE ZEROS_LIKE
        """,
    }
)


class OnertMicro(Target):
    name = title = "onert-micro"
    format = "circle"
    reads_offset_buffers = False
    static_memory = True
    integer_io = True
    wider_types = ("float32",)
    modes = ("int8",)
    kernels = _KERNELS
    # The last two truncate where they should round. In a variance, that half step cost the sample 7 dB.
    miscomputed: ClassVar = dict.fromkeys(
        ("LEAKY_RELU", "LOGISTIC", "MEAN", "RELU", "RELU6", "SQUARED_DIFFERENCE", "TANH"), ("int8",)
    )
    quirks = onert_micro_quirks.QUIRKS
    integer_rules = (onert_micro_quirks.product_zero_points,)
    weight_schemes: ClassVar[FormTable] = {
        "int8": {"CONV_2D": "8c", "DEPTHWISE_CONV_2D": "8c", "*": "8t"},
        "dynamic": {"*": "8t"},
        "weight-only": {"*": "8t"},
    }
    conversions: ClassVar = {"float32": ("int8",), "int8": ("float32",)}

    def needs_symmetric_inputs(self, op: Operator) -> bool:
        return op.kind == "MUL"

    def model_findings(self, model: Model) -> Iterator[Finding]:
        for graph in model.graphs:
            for op in onert_micro_quirks.overwritten_inputs(graph):
                view = OperatorView(op, self)
                message = f"onert-micro writes this {op.kind} over an input that is smaller, and corrupts its heap"
                yield view.finding("error", "in-place", message, view.requantize)


ONERT_MICRO = OnertMicro()
