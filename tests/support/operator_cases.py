"""One small float model for each operator record, with samples to calibrate and judge it."""

import numpy as np

from qtool.formats.builtins import builtin_of
from qtool.model import Operator, Tensor
from tests.support.builder import Builder

IMAGE = (1, 6, 6, 4)
ROWS = (1, 4, 64)
STRIDES = {"padding": "VALID", "stride_w": 2, "stride_h": 2}
PADDING = [[0, 0], [1, 1], [2, 0], [0, 0]]


class CaseBuilder(Builder):
    """Gives each input a lopsided range of its own, so that a kernel which ignores scale or zero point is caught."""

    def __init__(self):
        super().__init__()
        self.ranges = []
        self.whole_inputs = []

    def x(self, shape=IMAGE, low=-2.0, high=3.0, dtype="float32"):
        self.ranges.append((low, high))
        return self.input(shape, dtype)

    def y(self, shape=IMAGE):
        return self.x(shape, -1.5, 0.7)

    def positive(self):
        return self.x(IMAGE, 0.5, 3.0)

    def whole(self, high=3):
        """Whole numbers, which stay equal or unequal when they are quantized."""
        self.whole_inputs.append(self.x(IMAGE, -2, high))
        return self.whole_inputs[-1]

    def mask(self):
        return self.x(IMAGE, 0, 2, "bool")

    def state(self, *shape):
        return Tensor(f"state{self.random.integers(1 << 30)}", shape, is_variable=True)

    def several(self, kind, inputs, shapes, dtypes=("float32", "float32"), **options):
        """Adds an operator with two outputs."""
        outputs = [self.op(kind, inputs, shapes[0], dtypes[0], **options), Tensor("second", shapes[1], dtypes[1])]
        self.graph.operators[-1].outputs = list(outputs)
        return outputs

    def samples(self, count=16):
        def draw(tensor, low, high):
            values = self.random.uniform(low, high, (count, *tensor.shape))
            whole = tensor.dtype != "float32" or tensor in self.whole_inputs
            return (np.floor(values) if whole else values).astype(tensor.dtype)

        return [draw(tensor, *limits) for tensor, limits in zip(self.graph.inputs, self.ranges, strict=True)]


def _variables(b):
    """Stores the input, reads it back and adds the two."""
    x = b.x()
    handle = b.op("VAR_HANDLE", [], (), "resource", shared_name="total", container="")
    b.graph.operators.append(Operator("ASSIGN_VARIABLE", [handle, x], []))
    return b.op("ADD", [b.op("READ_VARIABLE", [handle], IMAGE), x])


def _lstm_weights(b, features=64, units=32):
    gates = [b.weights(units, size) for size in (features, units) for _ in range(4)]
    return [*gates, None, None, None, *(b.random.normal(size=units) / 10 for _ in range(4)), None, None]


def _lstm(b, kind, shape, **options):
    inputs = [b.x(shape), *_lstm_weights(b), b.state(1, 32), b.state(1, 32), None, None, None, None]
    return b.op(kind, inputs, (*shape[:-1], 32), fused_activation_function="TANH", **options)


def _rnn_inputs(b):
    return [b.weights(32, 64), b.weights(32, 32), b.random.normal(size=32) / 10, b.state(1, 32)]


def _recurrent(b, kind, inputs, shape, **options):
    return b.op(kind, inputs, shape, fused_activation_function="TANH", **options)


def _both_ways(b, kind, inputs):
    return _recurrent(b, kind, [b.x(ROWS), *inputs], (1, 4, 64), merge_outputs=True, time_major=False)


def _unary(kind, make=CaseBuilder.x, **options):
    return lambda b: b.op(kind, [make(b)], **options)


def _binary(kind):
    return lambda b: b.op(kind, [b.x(), b.y()])


def _comparison(kind):
    return lambda b: b.op(kind, [b.whole(), b.whole()], dtype="bool")


def _reduction(kind):
    return lambda b: b.op(kind, [b.x(), [1, 2]], (1, 1, 1, 4), keep_dims=True)


def _pool(kind):
    return lambda b: b.op(kind, [b.x()], (1, 3, 3, 4), filter_width=2, filter_height=2, **STRIDES)


def _resize(kind):
    return lambda b: b.op(kind, [b.x(), [12, 12]], (1, 12, 12, 4))


def _index(kind):
    return lambda b: b.op(kind, [b.whole(40), 3], IMAGE[:3], "int32", output_type="int32")


def _select(kind):
    return lambda b: b.op(kind, [b.mask(), b.x(), b.y()])


def _each(make, kinds):
    return {kind: make(kind) for kind in kinds.split()}


CASES = {
    **_each(_unary, "ABS RELU RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH ELU GELU EXP LOGISTIC TANH LOG_SOFTMAX"),
    **_each(_unary, "L2_NORMALIZATION SQUARE NEG SIN COS"),
    **_each(lambda kind: _unary(kind, CaseBuilder.positive), "LOG SQRT RSQRT"),
    **_each(_binary, "ADD SUB MUL SQUARED_DIFFERENCE MAXIMUM MINIMUM ADD_N"),
    **_each(_comparison, "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"),
    **_each(_reduction, "MEAN SUM REDUCE_MAX REDUCE_MIN"),
    **_each(_pool, "AVERAGE_POOL_2D MAX_POOL_2D"),
    **_each(_resize, "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"),
    **_each(_index, "ARG_MAX ARG_MIN"),
    **_each(_select, "SELECT SELECT_V2"),
    "CONV_2D": lambda b: b.conv(b.x((1, 6, 6, 16)), 16),
    "DEPTHWISE_CONV_2D": lambda b: b.depthwise(b.x((1, 4, 4, 128))),
    "FULLY_CONNECTED": lambda b: b.dense(b.x(ROWS), 32),
    "TRANSPOSE_CONV": lambda b: b.op(
        "TRANSPOSE_CONV",
        [[1, 12, 12, 16], b.weights(16, 2, 2, 16), b.x((1, 6, 6, 16)), b.random.normal(size=16) / 10],
        (1, 12, 12, 16),
        **STRIDES,
    ),
    "BATCH_MATMUL": lambda b: b.op("BATCH_MATMUL", [b.x((2, 4, 64)), b.weights(2, 64, 32)], (2, 4, 32)),
    "EMBEDDING_LOOKUP": lambda b: b.op("EMBEDDING_LOOKUP", [b.x((5,), 0, 32, "int32"), b.weights(32, 64)], (5, 64)),
    "DIV": lambda b: b.op("DIV", [b.positive(), b.positive()]),
    "POW": lambda b: b.op("POW", [b.positive(), b.y()]),
    "PRELU": lambda b: b.op("PRELU", [b.x(), [[[0.1, 0.3, -0.2, 0.5]]]]),
    "REDUCE_PROD": lambda b: b.op("REDUCE_PROD", [b.x((1, 8, 2)), [2]], (1, 8)),
    "RELU6": lambda b: b.op("RELU6", [b.x(IMAGE, -4, 9)]),
    "LEAKY_RELU": _unary("LEAKY_RELU", alpha=0.2),
    "SOFTMAX": _unary("SOFTMAX", beta=1.0),
    "PAD": lambda b: b.op("PAD", [b.x(), PADDING], (1, 8, 8, 4)),
    "PADV2": lambda b: b.op("PADV2", [b.x(), PADDING, 1.5], (1, 8, 8, 4)),
    "MIRROR_PAD": lambda b: b.op("MIRROR_PAD", [b.x(), PADDING], (1, 8, 8, 4)),
    "CONCATENATION": lambda b: b.op("CONCATENATION", [b.x(), b.y()], (1, 6, 6, 8), axis=3),
    "PACK": lambda b: b.op("PACK", [b.x(ROWS), b.y(ROWS)], (1, 2, 4, 64), axis=1, values_count=2),
    "DYNAMIC_UPDATE_SLICE": lambda b: b.op("DYNAMIC_UPDATE_SLICE", [b.x(), b.y((1, 2, 6, 4)), [0, 1, 0, 0]], IMAGE),
    "RESHAPE": lambda b: b.op("RESHAPE", [b.x(), [1, 144]], (1, 144)),
    "SQUEEZE": lambda b: b.op("SQUEEZE", [b.x((1, 4, 1, 8))], (1, 4, 8), squeeze_dims=[2]),
    "EXPAND_DIMS": lambda b: b.op("EXPAND_DIMS", [b.x(ROWS), 1], (1, 1, 4, 64)),
    "TRANSPOSE": lambda b: b.op("TRANSPOSE", [b.x(), [0, 3, 1, 2]], (1, 4, 6, 6)),
    "SLICE": lambda b: b.op("SLICE", [b.x(), [0, 1, 2, 0], [1, 4, 3, 4]], (1, 4, 3, 4)),
    "STRIDED_SLICE": lambda b: b.op("STRIDED_SLICE", [b.x(), [0, 1, 0, 0], IMAGE, [1, 1, 2, 1]], (1, 5, 3, 4)),
    "GATHER": lambda b: b.op("GATHER", [b.x(), [4, 0, 2]], (1, 3, 6, 4), axis=1),
    "GATHER_ND": lambda b: b.op("GATHER_ND", [b.x(), [[0, 4], [0, 1]]], (2, 6, 4)),
    "TILE": lambda b: b.op("TILE", [b.x(), [1, 2, 1, 1]], (1, 12, 6, 4)),
    "REVERSE_V2": lambda b: b.op("REVERSE_V2", [b.x(), [1]], IMAGE),
    "BROADCAST_TO": lambda b: b.op("BROADCAST_TO", [b.x((1, 1, 6, 4)), IMAGE], IMAGE),
    "FILL": lambda b: b.op("FILL", [IMAGE, b.x(())], IMAGE),
    "SPACE_TO_DEPTH": lambda b: b.op("SPACE_TO_DEPTH", [b.x()], (1, 3, 3, 16), block_size=2),
    "DEPTH_TO_SPACE": lambda b: b.op("DEPTH_TO_SPACE", [b.x()], (1, 12, 12, 1), block_size=2),
    "SPACE_TO_BATCH_ND": lambda b: b.op("SPACE_TO_BATCH_ND", [b.x(), [2, 2], [[0, 0], [0, 0]]], (4, 3, 3, 4)),
    "BATCH_TO_SPACE_ND": lambda b: b.op("BATCH_TO_SPACE_ND", [b.x((4, 3, 3, 4)), [2, 2], [[0, 0], [0, 0]]], IMAGE),
    "UNPACK": lambda b: b.several("UNPACK", [b.x((1, 2, 6, 4))], [(1, 6, 4)] * 2, axis=1, num=2),
    "SPLIT": lambda b: b.several("SPLIT", [3, b.x()], [(1, 6, 6, 2)] * 2, num_splits=2),
    "SPLIT_V": lambda b: b.several("SPLIT_V", [b.x(), [1, 3], 3], [(1, 6, 6, 1), (1, 6, 6, 3)], num_splits=2),
    "TOPK_V2": lambda b: b.several("TOPK_V2", [b.x(ROWS), 3], [(1, 4, 3)] * 2, ("float32", "int32"))[0],
    "SHAPE": lambda b: b.op("SHAPE", [b.x()], (4,), "int32", out_type="int32"),
    "WHERE": lambda b: b.op("WHERE", [b.op("MUL", [b.x((1, 4), 1, 2), [1.0, 0.0, -1.0, 0.0]])], (2, 2), "int64"),
    "READ_VARIABLE": _variables,
    "ASSIGN_VARIABLE": _variables,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda b: _lstm(b, "UNIDIRECTIONAL_SEQUENCE_LSTM", ROWS, time_major=False),
    "LSTM": lambda b: _lstm(b, "LSTM", (1, 64)),
    "RNN": lambda b: _recurrent(b, "RNN", [b.x((1, 64)), *_rnn_inputs(b)], (1, 32)),
    "UNIDIRECTIONAL_SEQUENCE_RNN": lambda b: _recurrent(
        b, "UNIDIRECTIONAL_SEQUENCE_RNN", [b.x(ROWS), *_rnn_inputs(b)], (1, 4, 32)
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": lambda b: _both_ways(
        b, "BIDIRECTIONAL_SEQUENCE_RNN", [*_rnn_inputs(b), *_rnn_inputs(b), None, None, None]
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": lambda b: _both_ways(
        b,
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        [*_lstm_weights(b), *_lstm_weights(b), *(b.state(1, 32) for _ in range(4)), *[None] * 9],
    ),
    "SVDF": lambda b: b.op(
        "SVDF", [b.x((1, 64)), b.weights(64, 64), b.weights(64, 16), np.zeros(32), b.state(1, 1024)], (1, 32), rank=2
    ),
    "RMS_NORM": lambda b: b.op("RMS_NORM", [b.x(), [1.0, 0.5, -0.7, 1.2]], epsilon=1e-5),
    "INSTANCE_NORM": lambda b: b.op("INSTANCE_NORM", [b.x(), [1.0, 0.5, -0.7, 1.2], [0.1, 0, -0.3, 0.2]], epsilon=1e-5),
    "ROPE": lambda b: b.op("ROPE", [b.x((1, 2, 1, 8)), b.weights(1, 1, 1, 8), b.weights(1, 1, 1, 8)]),
    "GRU": lambda b: b.op(
        "GRU",
        [b.x((4, 1, 16)), b.weights(24, 16), np.zeros(24), b.weights(24, 8), np.zeros(24), np.zeros((1, 8))],
        (1, 1, 8),
    ),
}


def build(case):
    """The model, and an array of samples for each of its inputs. `case` is a kind, or a function of a builder."""
    builder = CaseBuilder()
    outputs = CASES.get(case, case)(builder)
    model = builder.model(*(outputs if isinstance(outputs, list) else [outputs]))
    if any(builtin_of(op.kind).code < 0 for op in model.operators()):
        model.format = "circle"
    return model, builder.samples()
