"""The records. Each row starts with the scale rule, the versions for int8 and int16, and the traits.

Which runtime computes an operator at which precision is the business of `qtool.targets`.
"""

from math import inf

from qtool.model import Operator
from qtool.operators.record import OperatorRecord as Record
from qtool.operators.record import Trait, WeightRole

_LAYER = Trait.LINEAR | Trait.HYBRID
_ARITHMETIC = Trait.ARITHMETIC | Trait.LINEAR | Trait.KEEPS_WHOLE_NUMBERS | Trait.FUSES_ACTIVATION | Trait.RESCALES
_RECTIFIER = Trait.ACTIVATION | Trait.CLAMPS | Trait.SCALE_COMMUTES | Trait.FUSIBLE
_LSTM = (*range(1, 12), 16)
_BIDIRECTIONAL_LSTM = (*_LSTM, *range(18, 29), 33, *range(40, 48))

# The kinds that qtool knows how to quantize.
RECORDS: dict[str, Record] = {
    # Weights
    "CONV_2D": Record("free", (3, 4), _LAYER | Trait.FUSES_ACTIVATION, weights=WeightRole(1, 2, 0)),
    "DEPTHWISE_CONV_2D": Record("free", (3, 5), _LAYER | Trait.FUSES_ACTIVATION, weights=WeightRole(1, 2, 3)),
    "FULLY_CONNECTED": Record(
        "free", (4, 7), _LAYER | Trait.FUSES_ACTIVATION | Trait.ASYMMETRIC_INPUTS, weights=WeightRole(1, 2, 0)
    ),
    "TRANSPOSE_CONV": Record("free", (2, 2), _LAYER, data=(2,), weights=WeightRole(1, 3, 0)),
    "BATCH_MATMUL": Record(
        "free",
        (2, 3),
        Trait.LINEAR | Trait.RESCALES | Trait.HYBRID | Trait.ASYMMETRIC_INPUTS,
        data=(0, 1),
        weights=WeightRole(1, None, -1),
    ),
    "EMBEDDING_LOOKUP": Record("same", (3, 3), Trait.HYBRID, data=(), weights=WeightRole(1, None, 0)),
    # Arithmetic
    "ADD": Record("free", (2, 3), _ARITHMETIC, data=(0, 1)),
    "SUB": Record("free", (2, 5), _ARITHMETIC, data=(0, 1)),
    "MUL": Record("free", (2, 4), _ARITHMETIC, data=(0, 1)),
    "DIV": Record("free", (1, 1), data=(0, 1), pole=1, hazard="a normalization"),
    "SQUARED_DIFFERENCE": Record("free", (2, 2), Trait.RESCALES, data=(0, 1)),
    "MAXIMUM": Record("same", (2, 4), data=(0, 1)),
    "MINIMUM": Record("same", (2, 4), data=(0, 1)),
    "ADD_N": Record("free", (1, 1), data=None),
    "POW": Record("free", (1, 1), data=(0, 1)),
    # Functions of one value
    "ABS": Record("free", (2, 3), Trait.SCALE_COMMUTES),
    "NEG": Record("free", (1, 1), Trait.SCALE_COMMUTES),
    "RELU": Record("free", (2, 3), _RECTIFIER, flat_outside=(0.0, inf)),
    "RELU6": Record("free", (2, 3), _RECTIFIER, flat_outside=(0.0, 6.0)),
    "RELU_N1_TO_1": Record("free", (1, 1), Trait.CLAMPS | Trait.FUSIBLE, flat_outside=(-1.0, 1.0)),
    "RELU_0_TO_1": Record("free", (1, 1), Trait.CLAMPS, flat_outside=(0.0, 1.0)),
    "LEAKY_RELU": Record("free", (1, 2), Trait.ACTIVATION | Trait.SCALE_COMMUTES | Trait.RESCALES),
    "PRELU": Record("free", (1, 1), Trait.ACTIVATION | Trait.SCALE_COMMUTES),
    "HARD_SWISH": Record("free", (1, 1), Trait.ACTIVATION | Trait.RESCALES, flat_outside=(-3.0, inf)),
    "ELU": Record("free", (1, 1), Trait.ACTIVATION),
    "GELU": Record(
        "free", (2, 1), Trait.ACTIVATION, flat_outside=(-5.5, inf), hazard="an activation with outlier channels"
    ),
    "EXP": Record("free", (2, 2), hazard="a softmax"),
    "LOG": Record("free", (2, 2), pole=0, hazard="a logarithm"),
    "SQRT": Record("free", (2, 2), Trait.NONNEGATIVE_INPUT, hazard="a normalization"),
    "RSQRT": Record("free", (2, 3), Trait.NONNEGATIVE_INPUT, pole=0, hazard="a normalization"),
    "SQUARE": Record("free", (1, 1)),
    "SIN": Record("free", (1, 1)),
    "COS": Record("free", (1, 1)),
    "LOGISTIC": Record("fixed", (2, 3), Trait.ACTIVATION, fixed=(1 / 256, -128), decay=1, bounded=True),
    "TANH": Record("fixed", (2, 3), Trait.ACTIVATION, fixed=(1 / 128, 0), decay=2, bounded=True),
    # Reductions, pools and normalizations
    "MEAN": Record("free", (2, 3), Trait.SUMMARIZES | Trait.LINEAR | Trait.RESCALES, axes=1),
    "SUM": Record("free", (2, 1), Trait.SUMMARIZES | Trait.LINEAR | Trait.RESCALES, axes=1),
    "REDUCE_PROD": Record("free", (2, 2)),
    "REDUCE_MAX": Record("same", (2, 3), Trait.SUMMARIZES | Trait.IGNORES_LOW_VALUES, axes=1),
    "REDUCE_MIN": Record("same", (2, 3), axes=1),
    "AVERAGE_POOL_2D": Record("same", (2, 3), Trait.PER_CHANNEL | Trait.AVERAGES),
    "MAX_POOL_2D": Record("same", (2, 3), Trait.PER_CHANNEL | Trait.IGNORES_LOW_VALUES),
    "SOFTMAX": Record(
        "fixed", (2, 3), Trait.IGNORES_LOW_VALUES, fixed=(1 / 256, -128), bounded=True, hazard="a softmax"
    ),
    "LOG_SOFTMAX": Record("fixed", (2, 2), Trait.IGNORES_LOW_VALUES, fixed=(1 / 16, 127), hazard="a logarithm"),
    "L2_NORMALIZATION": Record("fixed", (2, 2), fixed=(1 / 128, 0), hazard="a normalization"),
    # Moving and choosing values
    "PAD": Record("same", (2, 3), Trait.PADS, by_axis=(1,)),
    "PADV2": Record("same", (2, 3), Trait.PADS, data=(0, 2), by_axis=(1,)),
    "MIRROR_PAD": Record("same", (2, 3), by_axis=(1,)),
    "CONCATENATION": Record("same", (2, 3), Trait.JOINS, data=None),
    "PACK": Record("same", (2, 3), Trait.JOINS, data=None),
    "UNPACK": Record("same", (2, 4)),
    "SPLIT": Record("same", (2, 4), data=(1,), axes=0),
    "SPLIT_V": Record("same", (2, 1), axes=2),
    "SELECT": Record("same", (1, 1), data=(1, 2)),
    "SELECT_V2": Record("same", (1, 1), data=(1, 2)),
    "DYNAMIC_UPDATE_SLICE": Record("same", (1, 4), data=(0, 1)),
    "RESHAPE": Record("same", (1, 1), Trait.RESHAPES),
    "SQUEEZE": Record("same", (1, 1), Trait.RESHAPES),
    "EXPAND_DIMS": Record("same", (1, 1), Trait.RESHAPES),
    "TRANSPOSE": Record("same", (2, 5), Trait.PERMUTES),
    "SLICE": Record("same", (2, 4), Trait.CUTS, by_axis=(1, 2)),
    "STRIDED_SLICE": Record("same", (2, 1), Trait.CUTS, by_axis=(1, 2, 3)),
    "GATHER": Record("same", (2, 4), Trait.CUTS),
    "GATHER_ND": Record("same", (1, 3)),
    "TILE": Record("same", (3, 1)),
    "REVERSE_V2": Record("same", (3, 1)),
    "BROADCAST_TO": Record("same", (3, 3)),
    "FILL": Record("same", (3, 3), data=(1,)),
    "RESIZE_BILINEAR": Record("same", (2, 4), Trait.PER_CHANNEL | Trait.AVERAGES),
    "RESIZE_NEAREST_NEIGHBOR": Record("same", (2, 4), Trait.PER_CHANNEL),
    "SPACE_TO_BATCH_ND": Record("same", (2, 4), Trait.PER_CHANNEL),
    "BATCH_TO_SPACE_ND": Record("same", (2, 4), Trait.PER_CHANNEL),
    "SPACE_TO_DEPTH": Record("same", (2, 2)),
    "DEPTH_TO_SPACE": Record("same", (2, 2)),
    "TOPK_V2": Record("same", (2, 3), Trait.AVERAGES),
    # Results that are not quantized
    "ARG_MAX": Record("none", (2, 2)),
    "ARG_MIN": Record("none", (2, 2)),
    "EQUAL": Record("none", (2, 5), Trait.COMPARES, data=(0, 1)),
    "NOT_EQUAL": Record("none", (2, 4), Trait.COMPARES, data=(0, 1)),
    "LESS": Record("none", (2, 3), Trait.COMPARES, data=(0, 1)),
    "LESS_EQUAL": Record("none", (2, 1), Trait.COMPARES, data=(0, 1)),
    "GREATER": Record("none", (2, 1), Trait.COMPARES, data=(0, 1)),
    "GREATER_EQUAL": Record("none", (2, 3), Trait.COMPARES, data=(0, 1)),
    "SHAPE": Record("none", (1, 1), Trait.LINEAR),
    "WHERE": Record("none", (2, 2), Trait.VALUE_SHAPED),
    # State
    "READ_VARIABLE": Record("same", (1, 1), Trait.STATEFUL, data=()),
    "ASSIGN_VARIABLE": Record("same", (1, 1), Trait.AVERAGES | Trait.STATEFUL, data=(1,)),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Record("free", (1, 5), Trait.HYBRID | Trait.ASYMMETRIC_INPUTS, matrices=_LSTM),
    "LSTM": Record("free", (1, 1), Trait.HYBRID | Trait.ASYMMETRIC_INPUTS, matrices=_LSTM),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Record("free", (1, 1), matrices=_BIDIRECTIONAL_LSTM),
    "SVDF": Record("free", (3, 3), Trait.ASYMMETRIC_INPUTS, matrices=(1, 2)),
    "RNN": Record("free", (1, 1), Trait.ASYMMETRIC_INPUTS, matrices=(1, 2)),
    "UNIDIRECTIONAL_SEQUENCE_RNN": Record("free", (1, 1), matrices=(1, 2)),
    "BIDIRECTIONAL_SEQUENCE_RNN": Record("free", (1, 1), matrices=(1, 2, 5, 6, 10, 11)),
    # Circle only
    "RMS_NORM": Record("free", (1, 1), Trait.CIRCLE_ONLY, data=(0, 1, 2), hazard="a normalization"),
    "INSTANCE_NORM": Record("free", (1, 1), Trait.CIRCLE_ONLY, data=(0, 1, 2), hazard="a normalization"),
    "ROPE": Record("free", (1, 1), Trait.CIRCLE_ONLY, data=(0, 1, 2)),
    "GRU": Record("free", (1, 1), Trait.CIRCLE_ONLY, matrices=(1, 3)),
}

# Kinds that have no scale rule, but whose traits matter.
_OTHERS: dict[str, Record] = {
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), Record(traits=Trait.CONVERTS)),
    **dict.fromkeys(("IF", "WHILE"), Record(traits=Trait.CONTROL_FLOW)),
    **dict.fromkeys(("VAR_HANDLE", "CALL_ONCE"), Record(traits=Trait.STATEFUL)),
    **dict.fromkeys(("ROUND", "FLOOR", "CEIL", "CAST"), Record(traits=Trait.KEEPS_WHOLE_NUMBERS)),
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"), Record(traits=Trait.RANDOM)),
    **dict.fromkeys(
        ("CUSTOM", "ATTENTION", "BCQ_FULLY_CONNECTED", "BCQ_GATHER", "RUN_MODEL"), Record(traits=Trait.OPAQUE)
    ),
    "UNIQUE": Record(traits=Trait.VALUE_SHAPED),
}
POST_PROCESSOR = "TFLite_Detection_PostProcess"  # ends an SSD; LiteRT has it, but it is opaque to calibration
_BUILT_IN = frozenset({"AudioSpectrogram", "Mfcc"})  # custom operators that LiteRT runs as it does any other
_ALL, _UNKNOWN = _OTHERS | RECORDS, Record()


def record_of(op: Operator | str) -> Record:
    """Of an operator, or of a kind or a fused activation by name. One that qtool does not know has no traits."""
    if isinstance(op, str):
        return _ALL.get(op, _UNKNOWN)
    return _UNKNOWN if op.custom_code in _BUILT_IN else _ALL.get(op.kind, _UNKNOWN)


def has_trait(op: Operator | str, traits: Trait) -> bool:
    """Whether it has any of them."""
    return record_of(op).traits._value_ & traits._value_ != 0  # a Flag's own & and `value` take several times as long
