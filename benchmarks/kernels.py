"""Times each bulk kernel on 16 M elements against its yardstick, in one run: python benchmarks/kernels.py

`quantize` is measured against XNNPACK's QUANTIZE on one thread through LiteRT, and every other kernel against
copying 16 M floats. A ratio of 1 or more means at least as fast.
"""

import argparse
import io
import time
from functools import partial

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from qtool import formats, kernels
from qtool import numerics as qn
from qtool.model import Graph, Model, Operator, Quantization, Tensor
from qtool.numerics import statistics
from qtool.numerics.arrays import storage
from qtool.numerics.requantization import ROUNDINGS

SHAPE = (16384, 1024)
COPY, XNNPACK = "copy", "XNNPACK"


def xnnpack_quantize(x, params):
    source = Tensor("x", x.shape)
    codes = Tensor("q", x.shape, "int8", quantization=Quantization.per_tensor(params.scale, params.zero_point))
    graph = Graph("main", [source], [codes], [Operator("QUANTIZE", [source], [codes])], [source, codes])
    file = io.BytesIO()
    formats.write(Model([graph]), file, "tflite")
    interpreter = Interpreter(model_content=file.getvalue(), num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    return interpreter.invoke


def cases(x):
    """(name, yardstick, call). Each call writes to an array that exists, as both yardsticks do."""
    random, channels = np.random.default_rng(1), SHAPE[1]
    out = {dtype: np.ones(SHAPE, storage(dtype)) for dtype in ("int8", "int16", "int32", "float16", "float32")}
    int8, int16 = qn.choose_params(-4, 5), qn.choose_params(-5, 5, "int16", symmetric=True)
    acc, bias = qn.saturate(x * 20000, "int32"), random.integers(-999, 999, channels, np.int32)
    scales = random.uniform(1e-4, 2e-3, channels)

    def into(dtype, function, *arguments, **options):
        return partial(function, *arguments, **options, out=out[dtype])

    yield "quantize", XNNPACK, into("int8", qn.quantize, x, int8)
    yield "quantize, to even", XNNPACK, into("int8", qn.quantize, x, int8, "even")
    for axis in (0, 1):
        params = qn.QuantParams(random.uniform(0.01, 0.1, SHAPE[axis]), axis=axis)
        yield f"quantize, channels on axis {axis}", XNNPACK, into("int8", qn.quantize, x, params)
    yield "dequantize", COPY, into("float32", qn.dequantize, qn.quantize(x, int8), int8)
    yield "min/max", COPY, partial(statistics.min_max, x)
    yield "min/max of rows", COPY, partial(statistics.row_min_max, x)
    for width in (3, 16, channels):
        columns = x.reshape(-1)[: x.size // width * width].reshape(-1, width)
        yield f"min/max of {width} channels", COPY, partial(statistics.column_min_max, columns)
    for source, rows in (("float32", x), ("float16", x.astype(np.float16)), ("bfloat16", x)):
        yield f"rows, {source}", COPY, into("int8", qn.quantize_rows, rows, source=source)
    for rounding in ROUNDINGS:
        yield f"requantize, {rounding}", COPY, into("int8", qn.requantize, acc, scales, 3, "int8", rounding, bias)
    long = acc.astype(np.int64) << 18
    for rounding in ("wide", "float64"):
        call = into("int16", qn.requantize, long, scales / 1024, 0, "int16", rounding, bias)
        yield f"requantize, {rounding}, from int64", COPY, call
    for stage in (qn.OutputStage.from_scale(1e-3), qn.OutputStage("scale", 3, 11), qn.OutputStage("float", 1e-3)):
        yield f"output stage, {stage.kind}", COPY, into("int8", stage.run, acc, bias)
    for dtype in ("int8", "int32", "float16", "bfloat16"):
        yield f"saturate to {dtype}", COPY, into(storage(dtype).name, qn.saturate, x, dtype)
    yield "saturate int32 to int8", COPY, into("int8", qn.saturate, acc, "int8")
    positive = np.abs(x)
    yield "rsqrt, float32", COPY, into("float32", qn.rsqrt, positive)
    for params in (int8, int16):
        yield (
            f"rsqrt, {params.dtype}",
            COPY,
            into(params.dtype, qn.rsqrt, qn.quantize(positive, params), params, params),
        )


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(repeats=7):
    """{name: {"ms", "yardstick", "yardstick_ms", "ratio"}}, each the best of `repeats` turns beside its yardstick."""
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    yardsticks = {COPY: partial(np.copyto, np.ones_like(x), x), XNNPACK: xnnpack_quantize(x, qn.choose_params(-4, 5))}
    results = {}
    for name, yardstick, call in cases(x):
        ours, theirs = np.min(
            [(seconds(call), seconds(yardsticks[yardstick])) for _ in range(repeats)], axis=0
        ).tolist()
        results[name] = {"ms": ours * 1e3, "yardstick": yardstick, "yardstick_ms": theirs * 1e3, "ratio": theirs / ours}
    return results


def show(results):
    print(f"{'kernel':34}{'ms':>7}  {'yardstick':10}{'ms':>6}{'ratio':>7}")
    for name, row in results.items():
        mark = "" if row["ratio"] >= 1 else "  slower"
        print(f"{name:34}{row['ms']:7.2f}  {row['yardstick']:10}{row['yardstick_ms']:6.2f}{row['ratio']:7.2f}{mark}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, help="default: every usable core")
    with kernels.limit_threads(parser.parse_args().threads):
        print(f"kernels: {kernels.active()}, threads: {kernels.thread_count()}")
        show(measure())
