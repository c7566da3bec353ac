"""Every builtin operator of the two schemas: its code, its options table and how many operands it takes."""

from __future__ import annotations

from typing import NamedTuple

from qtool.formats import generated_schema
from qtool.formats.option_tables import OPTION_TABLES
from qtool.formats.schema import CODE_PLACEHOLDER

# The schemas do not say which options are whose. An operator has the table of its own name, or one of these, or none.
_USERS_OF_OPTIONS = {
    "Conv3DOptions": "CONV_3D_TRANSPOSE",
    "L2NormOptions": "L2_NORMALIZATION",
    "MaximumMinimumOptions": "MAXIMUM MINIMUM",
    "Pool2DOptions": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "RandomOptions": "RANDOM_STANDARD_NORMAL RANDOM_UNIFORM MULTINOMIAL",
    "ReducerOptions": "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
}

# Nor do they count operands. These are the inputs and outputs; an operator that is not here may have any number.
_OPERAND_COUNTS = {
    ("0", "0"): "CALL_ONCE",
    ("0", "1"): "HASHTABLE VAR_HANDLE",
    ("1", "1"): """ABS AVERAGE_POOL_2D BITCAST BUCKETIZE CAST CEIL COMPLEX_ABS COS DENSIFY DEPTH_TO_SPACE DEQUANTIZE ELU
        EXP FAKE_QUANT FLOOR GELU HARD_SWISH HASHTABLE_SIZE IMAG L2_NORMALIZATION L2_POOL_2D LEAKY_RELU
        LOCAL_RESPONSE_NORMALIZATION LOG LOGICAL_NOT LOGISTIC LOG_SOFTMAX MATRIX_DIAG MAX_POOL_2D NEG QUANTIZE
        RANDOM_STANDARD_NORMAL RANDOM_UNIFORM RANK READ_VARIABLE REAL RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT
        SHAPE SIGN SIN SKIP_GRAM SOFTMAX SPACE_TO_DEPTH SQRT SQUARE SQUEEZE STABLEHLO_ABS STABLEHLO_CBRT
        STABLEHLO_CONVERT STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_LOGISTIC
        STABLEHLO_NEGATE STABLEHLO_RSQRT STABLEHLO_TANH TANH WHERE ZEROS_LIKE""",
    ("1", "1+"): "UNPACK",
    ("1", "2"): "UNIQUE",
    ("1+", "0+"): "IF",
    ("1+", "1"): "ADD_N CONCATENATION CONCAT_EMBEDDINGS PACK",
    ("1-2", "1"): "RESHAPE",
    ("2", "0"): "ASSIGN_VARIABLE",
    ("2", "1"): """ADD ARG_MAX ARG_MIN ATAN2 BATCH_MATMUL BITWISE_XOR BROADCAST_ARGS BROADCAST_TO CUMSUM DIV
        EMBEDDING_LOOKUP EQUAL EXPAND_DIMS FILL FLOOR_DIV FLOOR_MOD GATHER GATHER_ND GREATER GREATER_EQUAL LESS
        LESS_EQUAL LOGICAL_AND LOGICAL_OR MATRIX_SET_DIAG MAXIMUM MEAN MINIMUM MIRROR_PAD MUL MULTINOMIAL NOT_EQUAL POW
        PRELU REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
        REVERSE_SEQUENCE REVERSE_V2 RFFT2D RIGHT_SHIFT SEGMENT_SUM SQUARED_DIFFERENCE STABLEHLO_ADD STABLEHLO_AND
        STABLEHLO_COMPARE STABLEHLO_DIVIDE STABLEHLO_GATHER STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_MULTIPLY
        STABLEHLO_OR STABLEHLO_PAD STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_SHIFT_LEFT STABLEHLO_SUBTRACT SUB SUM
        TILE TRANSPOSE""",
    ("2", "1+"): "SPLIT",
    ("2", "2"): "TOPK_V2",
    ("2-3", "1"): "CONV_2D CONV_3D DEPTHWISE_CONV_2D LSH_PROJECTION PAD PADV2 RMS_NORM",
    ("2-3", "1-2"): "FULLY_CONNECTED",
    ("20-24", "1"): "UNIDIRECTIONAL_SEQUENCE_LSTM",
    ("3", "0"): "HASHTABLE_IMPORT",
    ("3", "1"): """BATCH_TO_SPACE_ND DILATE DYNAMIC_UPDATE_SLICE HASHTABLE_FIND INSTANCE_NORM RANGE ROPE SCATTER_ND
        SELECT SELECT_V2 SLICE SPACE_TO_BATCH_ND UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD
        UNSORTED_SEGMENT_SUM""",
    ("3", "1+"): "SPLIT_V",
    ("3", "2"): "HASHTABLE_LOOKUP",
    ("3-4", "1"): "CONV_3D_TRANSPOSE TRANSPOSE_CONV",
    ("39-48", "1-2"): "BIDIRECTIONAL_SEQUENCE_LSTM",
    ("4", "1"): "ONE_HOT SPARSE_TO_DENSE STRIDED_SLICE",
    ("4-6", "1"): "GRU",
    ("5", "1"): "EMBEDDING_LOOKUP_SPARSE RNN SVDF UNIDIRECTIONAL_SEQUENCE_RNN",
    ("5", "2"): "NON_MAX_SUPPRESSION_V4",
    ("5-24", "1-4"): "LSTM",
    ("6", "3"): "NON_MAX_SUPPRESSION_V5",
    ("9-12", "1-2"): "BIDIRECTIONAL_SEQUENCE_RNN",
}


class Builtin(NamedTuple):
    """Counts read "2", "2-3" or "1+". Inputs past the lower bound of a range may be omitted."""

    code: int  # negative for the operators that only Circle has
    options_tag: int
    inputs: str = "0+"
    outputs: str = "0+"


def _builtins() -> dict[str, Builtin]:
    tags = {table.removesuffix("Options").upper(): tag for tag, table in OPTION_TABLES.items()}
    for tag, table in OPTION_TABLES.items():
        tags |= {kind.replace("_", ""): tag for kind in _USERS_OF_OPTIONS.get(table, "").split()}
    counts = {kind: pair for pair, kinds in _OPERAND_COUNTS.items() for kind in kinds.split()}
    return {
        kind: Builtin(code, tags.get(kind.replace("_", ""), 0), *counts.get(kind, ()))
        for code, kind in generated_schema.ENUMS["BuiltinOperator"].items()
        if code != CODE_PLACEHOLDER
    }


BUILTINS = _builtins()
KINDS = {builtin.code: kind for kind, builtin in BUILTINS.items()}

# An operator from a newer schema goes by its code, as in BUILTIN_210.
_UNKNOWN_PREFIX = "BUILTIN_"


def kind_of(code: int) -> str:
    return KINDS.get(code) or f"{_UNKNOWN_PREFIX}{code}"


def builtin_of(kind: str) -> Builtin:
    return BUILTINS.get(kind) or Builtin(int(kind.removeprefix(_UNKNOWN_PREFIX)), 0)
