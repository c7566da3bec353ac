"""Times single operators on LiteRT, for the costs in qtool/targets/xnnpack.py: python -m benchmarks.operators"""

import math
import time

import numpy as np

import qtool
from benchmarks.cases import print_table
from qtool.runtime.litert import Program, to_stored
from tests.support.builder import Builder
from tests.support.delegate import undelegated

IMAGE, TOKENS = (1, 40, 40, 64), (1, 256, 384)
WINDOW = {"padding": "SAME", "stride_w": 1, "stride_h": 1, "filter_height": 2, "filter_width": 2}
UNARY = "ABS RELU HARD_SWISH ELU GELU EXP LOG SQRT RSQRT LOGISTIC TANH LOG_SOFTMAX L2_NORMALIZATION"
BINARY = "ADD MUL DIV SQUARED_DIFFERENCE MAXIMUM"
FORMS = ("float32", "int8", "int16", "dynamic", "int8, int4", "dynamic, int4", "weight-only, int4")

# Each builds one operator, and gives the multiplications for each value of its output.
CASES = {
    "CONV_2D 3x3": (lambda b: b.conv(b.input(IMAGE), 64), 576),
    "CONV_2D 1x1": (lambda b: b.conv(b.input(IMAGE), 64, size=1), 64),
    "CONV_2D 1x1 of 16": (lambda b: b.conv(b.input((1, 80, 80, 16)), 16, size=1), 16),
    "DEPTHWISE_CONV_2D": (lambda b: b.depthwise(b.input(IMAGE)), 9),
    "FULLY_CONNECTED": (lambda b: b.dense(b.input(TOKENS), 384), 384),
    "FULLY_CONNECTED, one row": (lambda b: b.dense(b.input((1, 1024)), 1024), 1024),
    "BATCH_MATMUL": (lambda b: b.op("BATCH_MATMUL", [b.input((1, 256, 64)), b.input((1, 64, 256))], (1, 256, 256)), 64),
    "BATCH_MATMUL adj_y": (
        lambda b: b.op("BATCH_MATMUL", [b.input((1, 256, 64)), b.input((1, 256, 64))], (1, 256, 256), adj_y=True),
        64,
    ),
    **{kind: (lambda b, kind=kind: b.op(kind, [b.input(IMAGE)]), 1) for kind in UNARY.split()},
    **{kind: (lambda b, kind=kind: b.op(kind, [b.input(IMAGE), b.input(IMAGE)]), 1) for kind in BINARY.split()},
    "MUL by channel": (lambda b: b.op("MUL", [b.input(IMAGE), b.input((1, 1, 1, 64))]), 1),
    "SQUARED_DIFFERENCE by row": (lambda b: b.op("SQUARED_DIFFERENCE", [b.input(TOKENS), b.input((1, 256, 1))]), 1),
    "LEAKY_RELU": (lambda b: b.op("LEAKY_RELU", [b.input(IMAGE)], alpha=0.1), 1),
    "PRELU": (lambda b: b.op("PRELU", [b.input(IMAGE), b.weights(1, 1, 64)]), 1),
    "SOFTMAX": (lambda b: b.op("SOFTMAX", [b.input(TOKENS)], beta=1.0), 1),
    "MEAN": (lambda b: b.op("MEAN", [b.input(TOKENS), [2]], (1, 256)), 384),
    "AVERAGE_POOL_2D": (lambda b: b.op("AVERAGE_POOL_2D", [b.input(IMAGE)], **WINDOW), 1),
    "MAX_POOL_2D": (lambda b: b.op("MAX_POOL_2D", [b.input(IMAGE)], **WINDOW), 1),
    "RESIZE_BILINEAR": (lambda b: b.op("RESIZE_BILINEAR", [b.input((1, 20, 20, 64)), [40, 40]], IMAGE), 1),
    "TRANSPOSE": (lambda b: b.op("TRANSPOSE", [b.input(IMAGE), [0, 3, 1, 2]], (1, 64, 40, 40)), 1),
    "PAD": (lambda b: b.op("PAD", [b.input((1, 38, 38, 64)), [[0, 0], [1, 1], [1, 1], [0, 0]]], IMAGE), 1),
    "STRIDED_SLICE": (lambda b: b.op("STRIDED_SLICE", [b.input((1, 40, 40, 128)), [0] * 4, IMAGE, [1] * 4], IMAGE), 1),
}


def nanoseconds(model, sample):
    with Program(model) as program:
        session, best = program.session(), math.inf
        session.invoke(list(map(to_stored, model.graphs[0].inputs, sample)))
        for _ in range(12):
            start = time.perf_counter()
            session.repeat()
            best = min(best, time.perf_counter() - start)
        return 1e9 * best, bool(undelegated(model))


def measure(name):
    build, products = CASES[name]
    b = Builder()
    model = b.model(result := build(b))
    data, row = [np.abs(values) + 0.5 for values in b.samples(2)], {"operator": name}
    for title, mode in ((title, title.partition(",")[0]) for title in FORMS):
        ports = {"input_type": mode, "output_type": mode} if "int" in mode else {}
        options = {"mode": mode, "effort": "fast", "prefer": "integer", **ports}
        if "int4" in title and not any(tensor.is_constant and tensor.size > 500 for tensor in model.tensors()):
            continue
        options["weights"] = "int4" if "int4" in title else "int8"
        if mode == "float32" or (done := qtool.quantize(model, data, **options)).report["operators"].get(mode):
            total, is_left = nanoseconds(model if mode == "float32" else done.model, [values[:1] for values in data])
            row[title] = f"{total / result.size / products:.3g}{' *' * is_left}"
    return row


if __name__ == "__main__":
    print_table("Nanoseconds for each value or multiplication; * is not delegated", list(map(measure, CASES)))
