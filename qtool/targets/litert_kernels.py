"""LiteRT's kernels, which also tell whether it can stand in for another target."""

from __future__ import annotations

from qtool.model import Model, Operator
from qtool.operators import RECORDS, record_of
from qtool.targets.kernels import kernel_table
from qtool.targets.modes import STATIC

KERNELS = kernel_table(
    {
        "float32 int8 int16 uint8 dynamic": "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV",
        "float32 int8 int16 dynamic": "BATCH_MATMUL",
        "float32 int8 int16 uint8": """
            ADD ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DIV DYNAMIC_UPDATE_SLICE
            EQUAL EXPAND_DIMS FILL GATHER GATHER_ND GELU GREATER GREATER_EQUAL LEAKY_RELU LESS LESS_EQUAL LOGISTIC
            MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NOT_EQUAL PACK PAD PADV2 PRELU READ_VARIABLE REDUCE_MAX
            REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT SELECT_V2 SHAPE
            SLICE SOFTMAX SPACE_TO_BATCH_ND SPLIT SPLIT_V SQUEEZE STRIDED_SLICE SUB SUM TANH TILE TOPK_V2 TRANSPOSE
            UNPACK
        """,
        "float32 int8 uint8 dynamic": "EMBEDDING_LOOKUP LSTM",
        "float32 int8 dynamic": "SVDF UNIDIRECTIONAL_SEQUENCE_LSTM",
        "float32 int8 int16": "ABS EXP LOG REDUCE_PROD RSQRT SQRT",
        "float32 int8 uint8": """
            ARG_MAX ARG_MIN DEPTH_TO_SPACE HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX RELU_0_TO_1 RELU_N1_TO_1
            SPACE_TO_DEPTH
        """,
        "float32 dynamic": "BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN RNN UNIDIRECTIONAL_SEQUENCE_RNN",
        "float32 int16": "NEG",
        "float32 int8": "ELU SQUARED_DIFFERENCE",
        "float32": "ADD_N COS POW SIN SQUARE WHERE",
    }
)


def is_foreign_to_litert(model: Model) -> bool:
    """Whether it has quantized operators that LiteRT lacks, or would run without complaint and wrongly."""
    return any(_lacks_kernel(op) or (model.format == "circle" and _has_foreign_weights(op)) for op in model.operators())


def _lacks_kernel(op: Operator) -> bool:
    result = op.outputs[0] if op.kind in RECORDS and op.outputs else None
    if not (result and result.quantization and result.dtype in STATIC):
        return False
    return result.dtype not in KERNELS.get(op.label, ())


def _has_foreign_weights(op: Operator) -> bool:
    """ONE's schemes have int16 weights, and unsigned ones with a zero point for each channel."""
    role = record_of(op).weights
    weights = op.input(role.position) if role else None
    if not (weights and weights.is_constant and weights.quantization):
        return False
    unsigned, is_hybrid = weights.dtype.startswith("u"), not op.outputs[0].quantization
    return weights.dtype == "int16" or (unsigned and (weights.quantization.per_channel or is_hybrid))
