"""The records. A kind that is missing here has no integer kernel on any target.

Each row gives the scale rule, the versions for int8 and int16, and the precisions that are computed correctly by
LiteRT, TFLite Micro, the Ethos-U55, onert and onert-micro. The tests run the first four on the real thing.
"""

from qtool.operators.record import Kernels, WeightRole
from qtool.operators.record import OperatorRecord as Record

_LSTM = (*range(1, 12), 16)
_BIDIRECTIONAL_LSTM = (*_LSTM, *range(18, 29), 33, *range(40, 48))

# fmt: off
RECORDS: dict[str, Record] = {
    # Weights
    "CONV_2D": Record("free", (3, 4), Kernels("f 8 16 u8 d", "f 8 16", "8 16 u8", "f 8 u8 d", "f 8"),
                      weights=WeightRole(1, 2, 0)),
    "DEPTHWISE_CONV_2D": Record("free", (3, 5), Kernels("f 8 16 u8 d", "f 8 16", "8 16 u8", "f 8 u8 d", "f 8"),
                                weights=WeightRole(1, 2, 3)),
    "FULLY_CONNECTED": Record("free", (4, 7), Kernels("f 8 16 u8 d", "f 8 16", "8 16 u8", "f u8 d", "f 8 d"),
                              weights=WeightRole(1, 2, 0)),
    "TRANSPOSE_CONV": Record("free", (2, 2), Kernels("f 8 16 u8 d", "f 8 16", "8 16 u8", "", "f"),
                             data=(2,), weights=WeightRole(1, 3, 0)),
    "BATCH_MATMUL": Record("free", (2, 3), Kernels("f 8 16 d", "f 8 16", "8", "f", "f"),
                           data=(0, 1), weights=WeightRole(1, None, -1)),
    "EMBEDDING_LOOKUP": Record("same", (3, 3), Kernels("f 8 16! u8 d", "f 8 d", one="f"),
                               data=(), weights=WeightRole(1, None, 0)),

    # Arithmetic
    "ADD": Record("free", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f 8 u8", "f 8"), data=(0, 1)),
    "SUB": Record("free", (2, 5), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f 8 u8", "f 8"), data=(0, 1)),
    "MUL": Record("free", (2, 4), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f 8 u8", "f 8"), data=(0, 1)),
    "DIV": Record("free", (1, 1), Kernels("f 8 16 u8", "f 8", "", "f", "f"), data=(0, 1)),
    "SQUARED_DIFFERENCE": Record("free", (2, 2), Kernels("f 8", "f 8 16", "8 16 u8", "f", "f"), data=(0, 1)),
    "MAXIMUM": Record("same", (2, 4), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f u8", "f"), data=(0, 1)),
    "MINIMUM": Record("same", (2, 4), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f u8", "f"), data=(0, 1)),
    "ADD_N": Record("free", (1, 1), Kernels("f", "f", "", "f", "f"), data=None),
    "POW": Record("free", (1, 1), Kernels("f", "", "", "f"), data=(0, 1)),

    # Functions of one value
    "ABS": Record("free", (2, 3), Kernels("f 8 16", "f 8 16", "8 16 u8", "f", "f")),
    "NEG": Record("free", (1, 1), Kernels("f 8! 16", "f", "16", "f", "f")),
    "RELU": Record("free", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f", "f")),
    "RELU6": Record("free", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f", "f")),
    "RELU_N1_TO_1": Record("free", (1, 1), Kernels("f 8 u8", "", "8 16 u8")),
    "RELU_0_TO_1": Record("free", (1, 1), Kernels("f 8 u8", "", "8 16 u8")),
    "LEAKY_RELU": Record("free", (1, 2), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f", "f")),
    "PRELU": Record("free", (1, 1), Kernels("f 8 16 u8", "f 8 16", "8")),
    "HARD_SWISH": Record("free", (1, 1), Kernels("f 8 u8", "f 8", "8 u8")),
    "ELU": Record("free", (1, 1), Kernels("f 8", "f 8", "8", "f", "f")),
    "GELU": Record("free", (2, 1), Kernels("f 8 16 u8", "", "8 u8", "f")),
    "EXP": Record("free", (2, 2), Kernels("f 8 16", "f", "8 16 u8", "f", "f")),
    "LOG": Record("free", (2, 2), Kernels("f 8 16", "f", "8 16", "f", "f")),
    "SQRT": Record("free", (2, 2), Kernels("f 8 16", "f", "", "f", "f"), nonnegative_input=True),
    "RSQRT": Record("free", (2, 3), Kernels("f 8 16", "f 8 16", "8 16", "f", "f 8"), nonnegative_input=True),
    "SQUARE": Record("free", (1, 1), Kernels("f", "f", "", "f", "f")),
    "SIN": Record("free", (1, 1), Kernels("f", "f", "", "f", "f")),
    "COS": Record("free", (1, 1), Kernels("f", "f", "", "f", "f")),
    "LOGISTIC": Record("fixed", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f u8", "f 8!"),
                       fixed=(1 / 256, -128)),
    "TANH": Record("fixed", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f u8", "f"), fixed=(1 / 128, 0)),

    # Reductions, pools and normalizations
    "MEAN": Record("free", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f u8", "f 8!")),
    "SUM": Record("free", (2, 1), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f u8!", "f")),
    "REDUCE_PROD": Record("free", (2, 2), Kernels("f 8 16", "", "", "f", "f")),
    "REDUCE_MAX": Record("same", (2, 3), Kernels("f 8 16 u8", "f 8", "8 16 u8", "f", "f")),
    "REDUCE_MIN": Record("same", (2, 3), Kernels("f 8 16 u8", "f 8", "8 16 u8")),
    "AVERAGE_POOL_2D": Record("same", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f 8 u8", "f 8")),
    "MAX_POOL_2D": Record("same", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f u8", "f 8")),
    "SOFTMAX": Record("fixed", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f 8 u8", "f 8"),
                      fixed=(1 / 256, -128)),
    "LOG_SOFTMAX": Record("fixed", (2, 2), Kernels("f 8 u8", "f 8", "", "f u8", "f"), fixed=(1 / 16, 127)),
    "L2_NORMALIZATION": Record("fixed", (2, 2), Kernels("f 8 u8", "f 8", "", "f u8", "f"), fixed=(1 / 128, 0)),

    # Moving and choosing values
    "PAD": Record("same", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f 8 u8", "f 8")),
    "PADV2": Record("same", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f 8 u8"), data=(0, 2)),
    "MIRROR_PAD": Record("same", (2, 3), Kernels("f 8 16 u8", "f 8", "8 16 u8")),
    "CONCATENATION": Record("same", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f 8 u8", "f 8"), data=None),
    "PACK": Record("same", (2, 3), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f", "f"), data=None),
    "UNPACK": Record("same", (2, 4), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f", "f")),
    "SPLIT": Record("same", (2, 4), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f u8", "f"), data=(1,)),
    "SPLIT_V": Record("same", (2, 1), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f! u8!", "f")),
    "SELECT": Record("same", (1, 1), Kernels("f 8 16 u8", "", "", "f"), data=(1, 2)),
    "SELECT_V2": Record("same", (1, 1), Kernels("f 8 16 u8", "f 8 16", "", "f"), data=(1, 2)),
    "DYNAMIC_UPDATE_SLICE": Record("same", (1, 4), Kernels("f 8 16 u8", "f 8 16"), data=(0, 1)),
    "RESHAPE": Record("same", (1, 1), Kernels("f 8 16 u8", "f 8 16 u8", "8 16 u8", "f 8 u8", "f 8")),
    "SQUEEZE": Record("same", (1, 1), Kernels("f 8 16 u8", "f 8 16 u8", "8 16 u8", "f 8 u8")),
    "EXPAND_DIMS": Record("same", (1, 1), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f 8 u8", "f")),
    "TRANSPOSE": Record("same", (2, 5), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f u8", "f")),
    "SLICE": Record("same", (2, 4), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f u8", "f")),
    "STRIDED_SLICE": Record("same", (2, 1), Kernels("f 8 16 u8", "f 8 16", "8 16 u8", "f", "f 8")),
    "GATHER": Record("same", (2, 4), Kernels("f 8 16 u8", "f 8", "", "f u8", "f")),
    "GATHER_ND": Record("same", (1, 3), Kernels("f 8 16 u8", "f 8", "", "", "f")),
    "TILE": Record("same", (3, 1), Kernels("f 8 16 u8", "", "8 16 u8", "f")),
    "REVERSE_V2": Record("same", (3, 1), Kernels("f 8 16 u8", "f 8 16 u8", "", "f")),
    "BROADCAST_TO": Record("same", (3, 3), Kernels("f 8 16 u8", "f 8 16 u8", "", "f", "f")),
    "FILL": Record("same", (3, 3), Kernels("f 8 16 u8", "f 8", "", "f", "f"), data=(1,)),
    "RESIZE_BILINEAR": Record("same", (2, 4), Kernels("f 8 16 u8", "f 8", "8 16 u8", "f 8 u8")),
    "RESIZE_NEAREST_NEIGHBOR": Record("same", (2, 4), Kernels("f 8 16 u8", "f 8 16", "8 16 u8")),
    "SPACE_TO_BATCH_ND": Record("same", (2, 4), Kernels("f 8 16 u8", "f 8", "", "f u8", "f")),
    "BATCH_TO_SPACE_ND": Record("same", (2, 4), Kernels("f 8 16 u8", "f 8", "", "f u8", "f")),
    "SPACE_TO_DEPTH": Record("same", (2, 2), Kernels("f 8 u8", "f 8", "", "f u8", "f")),
    "DEPTH_TO_SPACE": Record("same", (2, 2), Kernels("f 8 u8", "f 8", "", "f 8 u8")),
    "TOPK_V2": Record("same", (2, 3), Kernels("f 8 16 u8")),

    # Results that are not quantized
    "ARG_MAX": Record("none", (2, 2), Kernels("f 8 u8", "f 8", "8 u8", "f 8! u8", "f")),
    "ARG_MIN": Record("none", (2, 2), Kernels("f 8 u8", "f 8", "", "f 8! u8", "f")),
    "EQUAL": Record("none", (2, 5), Kernels("f 8 16 u8", "f 8", "", "f u8", "f"), data=(0, 1)),
    "NOT_EQUAL": Record("none", (2, 4), Kernels("f 8 16 u8", "f 8", "", "f u8", "f"), data=(0, 1)),
    "LESS": Record("none", (2, 3), Kernels("f 8 16 u8", "f 8", "", "f u8", "f"), data=(0, 1)),
    "LESS_EQUAL": Record("none", (2, 1), Kernels("f 8 16 u8", "f 8", "", "f u8", "f"), data=(0, 1)),
    "GREATER": Record("none", (2, 1), Kernels("f 8 16 u8", "f 8 16!", "", "f u8", "f"), data=(0, 1)),
    "GREATER_EQUAL": Record("none", (2, 3), Kernels("f 8 16 u8", "f 8", "", "f u8", "f"), data=(0, 1)),
    "SHAPE": Record("none", (1, 1), Kernels("f 8 16 u8", "f 8 16 u8", "", "f 8 u8", "f 8")),
    "WHERE": Record("none", (2, 2), Kernels("f 8! u8!", one="f")),

    # State
    "READ_VARIABLE": Record("same", (1, 1), Kernels("f 8 16 u8", "f 8 16", one="f"), data=()),
    "ASSIGN_VARIABLE": Record("same", (1, 1), Kernels("f 8 16 u8", "f 8 16", one="f"), data=(1,)),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Record("free", (1, 5), Kernels("f 8 d", "f 8 16 d!", "8 16", "", "f", one="f"),
                                           matrices=_LSTM),
    "LSTM": Record("free", (1, 1), Kernels("f 8 u8 d", one="f"), matrices=_LSTM),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Record("free", (1, 1), Kernels("f d", one="f"), matrices=_BIDIRECTIONAL_LSTM),
    "SVDF": Record("free", (3, 3), Kernels("f 8 d", "f 8", "", "", "f 8", one="f"), matrices=(1, 2)),
    "RNN": Record("free", (1, 1), Kernels("f d", one="f"), matrices=(1, 2)),
    "UNIDIRECTIONAL_SEQUENCE_RNN": Record("free", (1, 1), Kernels("f d", one="f"), matrices=(1, 2)),
    "BIDIRECTIONAL_SEQUENCE_RNN": Record("free", (1, 1), Kernels("f d", one="f"), matrices=(1, 2, 5, 6, 10, 11)),

    # Circle only
    "RMS_NORM": Record("free", (1, 1), Kernels("", "", "", "f"), data=(0, 1, 2)),
    "INSTANCE_NORM": Record("free", (1, 1), Kernels(""), data=(0, 1, 2)),
    "ROPE": Record("free", (1, 1), Kernels("", "", "", "f"), data=(0, 1, 2)),
    "GRU": Record("free", (1, 1), Kernels("", "", "", "", "f", one="f"), matrices=(1, 3)),
}
# fmt: on

COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
