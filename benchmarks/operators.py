"""Measures single operators on LiteRT, and fits a processor's table in qtool/targets/cpus to them.

python -m benchmarks.operators host                              # times this machine, and writes its table
python -m benchmarks.operators arm-dotprod --emulate cortex-a76  # see benchmarks/cycles.py
"""

import argparse
import io
import itertools
import json
import math
import platform
import time
from collections import defaultdict
from importlib.metadata import version

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from scipy.optimize import nnls

import qtool
from benchmarks import cycles
from benchmarks.cases import print_table
from qtool import formats
from qtool.model import Quantization
from qtool.runtime.litert import to_stored
from qtool.targets.costs import kernels_of
from qtool.targets.cpus import CPU_NAMES, GENERIC, WITH_FLOAT16, resolve_cpu
from qtool.targets.float16_arithmetic import set_arithmetic
from qtool.targets.rates import GROUPED, MATRIX, RECURRENT, Rate, forms_of, work_of
from qtool.targets.xnnpack import XNNPACK, Xnnpack
from tests.support.builder import Builder
from tests.support.paths import ROOT

IMAGES = WIDE, NARROW = (1, 24, 24, 64), (1, 48, 48, 16)
UNARY = "ABS RELU HARD_SWISH ELU GELU EXP LOG SQRT RSQRT LOGISTIC TANH SOFTMAX LOG_SOFTMAX L2_NORMALIZATION LEAKY_RELU"
BINARY = "ADD MUL DIV SQUARED_DIFFERENCE MAXIMUM"
OPTIONS = {"SOFTMAX": {"beta": 1.0}, "LEAKY_RELU": {"alpha": 0.1}}
INT8 = {"mode": "int8", "input_type": "int8", "output_type": "int8"}
LAYER_FORMS = (INT8, {"mode": "dynamic"}, {"mode": "uint8", "input_type": "uint8", "output_type": "uint8"})
DENSE_FORMS = ({"mode": "dynamic", "weights": "int4"}, {"mode": "dynamic", "weights": "int4", "block_size": 32})
# What may explain an operator's times, the likeliest first. A fit takes no more of them than it has cases.
TERMS = {
    "CONV_2D": ("product", "value", "input"),
    MATRIX: ("product", "row", "weight", "value", "input"),
    "DEPTHWISE_CONV_2D": ("product", "value", "row"),
    GROUPED: ("product", "row"),
    RECURRENT: ("product", "row"),
    "BATCH_MATMUL": ("product", "value"),
    "MAX_POOL_2D": ("input", "row"),
}
TILES = tuple(itertools.product((1, 4, 8, 16), (1, 8, 16, 32)))
STANDS_FOR = {"ABS": "arithmetic", "STRIDED_SLICE": "movement"}  # the operators that have no case
PASSES, RUNS = 80, 3


def layers():
    """Each builds one operator."""
    windows = (8, 64, 64), (16, 16, 32), (24, 8, 8), (48, 3, 16), (24, 1, 64), (12, 24, 40), (24, 16, 16), (12, 64, 16)
    for side, depth, channels in windows:
        yield lambda b, s=side, d=depth, c=channels: b.conv(b.input((1, s, s, d)), c)
    for side, depth in ((32, 16), (64, 3), (16, 48)):
        yield lambda b, s=side, d=depth: _strided(b, b.conv(b.input((1, s, s, d)), 32))
    pointwise = (24, 64, 64), (48, 16, 16), (32, 16, 96), (24, 72, 24), (8, 96, 384), (8, 480, 80), (32, 12, 20)
    for side, depth, channels in (*pointwise, (48, 4, 32), (32, 24, 64)):
        yield lambda b, s=side, d=depth, c=channels: b.conv(b.input((1, s, s, d)), c, size=1)
    for shape, size in ((WIDE, 3), (NARROW, 3), ((1, 12, 12, 240), 3), (WIDE, 5), ((1, 24, 24, 72), 3), (WIDE, 1)):
        yield lambda b, s=shape, k=size: b.depthwise(b.input(s), weights=b.weights(1, k, k, s[-1]))
    yield from grouped_layers()
    for rows, depth, units in ((48, 256, 256), (1, 1024, 1024), (192, 32, 256), (96, 512, 32), (384, 32, 32)):
        yield lambda b, r=rows, d=depth, u=units: b.dense(b.input((1, r, d)), u)
    for depth in (64, 16):
        yield lambda b, d=depth: b.op("BATCH_MATMUL", [b.input((1, 128, d)), b.input((1, d, 128))], (1, 128, 128))


def grouped_layers():
    for window, channels in (((7, 7), 32), ((1, 31), 64)):
        yield lambda b, w=window, c=channels: b.depthwise(b.input((1, 12, 12, c)), weights=b.weights(1, *w, c))
    for depth, channels in ((1, 128), (2, 256), (4, 64), (8, 64), (16, 8), (16, 64), (32, 64)):
        yield lambda b, d=depth, c=channels: b.conv(b.input((1, 12, 12, 64)), c, weights=b.weights(c, 3, 3, d))


def recurrent_layers():
    for features, units in ((28, 20), (16, 64), (128, 32), (64, 128), (256, 256)):
        yield lambda b, f=features, u=units: b.lstm(b.input((1, 8, f)), u)


def _strided(b, result):
    b.graph.operators[0].options |= {"stride_w": 2, "stride_h": 2}
    result.shape = (1, result.shape[1] // 2, result.shape[2] // 2, result.shape[3])
    return result


def others():
    for kind in UNARY.split():
        yield lambda b, kind=kind: b.op(kind, [b.input(WIDE)], **OPTIONS.get(kind, {}))
    for kind, (first, second) in itertools.product(BINARY.split(), ((WIDE, WIDE), (NARROW, (1, 1, 1, 16)))):
        yield lambda b, kind=kind, x=first, y=second: b.op(kind, [b.input(x), b.input(y)])
    yield lambda b: b.op("TRANSPOSE", [b.input(WIDE), [0, 3, 1, 2]], (1, 64, 24, 24))
    yield lambda b: b.op("STRIDED_SLICE", [b.input((1, 24, 24, 128)), [0] * 4, WIDE, [1] * 4], WIDE)
    yield lambda b: b.op("MEAN", [b.input(WIDE), [1, 2]], (1, 1, 1, 64), keep_dims=True)
    yield lambda b: b.op("MEAN", [b.input(WIDE), [3]], (1, 24, 24, 1), keep_dims=True)
    for shape in IMAGES:
        yield from _on_image(shape)


def _on_image(shape):
    _, side, _, channels = shape
    small, thin = (1, side // 2, side // 2, channels), (1, side, side, channels // 2)
    window = {"padding": "VALID", "stride_w": 2, "stride_h": 2, "filter_height": 2, "filter_width": 2}
    yield lambda b: b.op("PRELU", [b.input(shape), b.weights(1, 1, channels)])
    yield lambda b: b.op("PAD", [b.input((1, side - 2, side - 2, channels)), [[0, 0], [1, 1], [1, 1], [0, 0]]], shape)
    yield lambda b: b.op("CONCATENATION", [b.input(thin), b.input(thin)], shape, axis=3)
    for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        yield lambda b, kind=kind: b.op(kind, [b.input(shape)], small, **window)
    for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        yield lambda b, kind=kind: b.op(kind, [b.input(small), [side, side]], shape)


def forms(build, options):
    """The float model, and each quantized one that still is that one operator."""
    b = Builder()
    model = b.model(build(b))
    data = [np.abs(values) + 0.5 for values in b.samples(2)]
    yield model
    kind = model.graphs[0].operators[0].kind
    for each in (*options, *(DENSE_FORMS if kind == "FULLY_CONNECTED" else ())):
        result = qtool.quantize(model, data, effort="fast", prefer="integer", oldest_runtime="litert-2.4", **each).model
        kernels = list(kernels_of(result.graphs[0]))
        if [(kernel.op.kind, kernel.precision) for kernel in kernels] == [(kind, each["mode"])]:
            yield result


def conversions():
    for kind, source, target in (("QUANTIZE", "float32", "int8"), ("DEQUANTIZE", "int8", "float32")):
        b = Builder()
        ports = b.input(WIDE, source), b.op(kind, b.graph.inputs, dtype=target)
        ports[target == "int8"].quantization = Quantization.per_tensor(0.1)
        yield b.model(ports[1])


def chain(shape, *kinds):
    b = Builder()
    tensor = b.input(shape)
    for kind in kinds:
        tensor = b.op(kind, [tensor])
    return b.model(tensor)


def job(model, arithmetic):
    model, random = model.copy(), np.random.default_rng(0)
    set_arithmetic(model, arithmetic)
    formats.write(model, stream := io.BytesIO(), "tflite")
    return stream.getvalue(), [to_stored(port, 0.5 + random.random(port.shape)) for port in model.graphs[0].inputs]


def time_here(jobs):
    """The best of many passes over all of them, so that a busy moment decides nothing."""
    interpreters, best = [Interpreter(model_content=content) for content, _ in jobs], [math.inf] * len(jobs)
    for interpreter, (_, sample) in zip(interpreters, jobs, strict=True):
        interpreter.allocate_tensors()
        for port, values in zip(interpreter.get_input_details(), sample, strict=True):
            interpreter.set_tensor(port["index"], values)
    for _, (index, interpreter), _ in itertools.product(range(PASSES), enumerate(interpreters), range(RUNS)):
        start = time.perf_counter_ns()
        interpreter.invoke()
        best[index] = min(best[index], time.perf_counter_ns() - start)
    return best


def measure(nanoseconds, has_float16):
    """Each case's kernel, arithmetic and time, without the call itself and without casting its ports to float16."""
    models = [*conversions()]
    for builds, options in ((layers(), LAYER_FORMS), (recurrent_layers(), LAYER_FORMS[:2]), (others(), [INT8])):
        models += (model for build in builds for model in forms(build, options))
    kernels = {model: next(kernels_of(model.graphs[0])) for model in models}
    cases = [(model, "float32") for model in models]
    for model, kernel in kernels.items() if has_float16 else ():
        is_float = kernel.precision in ("float32", "dynamic") and XNNPACK.is_delegated(kernel)
        if is_float and not Xnnpack(arithmetic="float16").ends_float16(kernel):
            cases.append((model, "float16"))
    blanks = (chain((1, 1), "ABS"), "float32"), (chain(WIDE, "ABS"), "float16"), (chain(WIDE, "ABS", "NEG"), "float16")
    call, once, twice, *times = nanoseconds([job(*case) for case in (*blanks, *cases)])
    cast = (2 * once - twice - call) / (2 * math.prod(WIDE))
    for (model, arithmetic), total in zip(cases, times, strict=True):
        ports = sum(port.size for port in model.graphs[0].inputs + model.graphs[0].outputs)
        yield kernels[model], arithmetic, max(total - call - cast * ports * (arithmetic == "float16"), 1)


def fit(works, times):
    """The rate with the least relative error, and the worst of those errors."""
    terms = TERMS.get(works[0].names[0], ("value", "row"))[: len(works)]
    fits = []
    for depth, channels in TILES if len(works) > len(terms) else TILES[:1]:
        tile = Rate(tile_depth=depth, tile_channels=channels)
        shares = np.array([[tile._replace(**{term: 1}).nanoseconds(work) for term in terms] for work in works])
        shares /= np.array(times)[:, None]
        rates, residual = nnls(shares, np.ones(len(works)))
        rate = tile._replace(**{term: float(f"{each:.3g}") for term, each in zip(terms, rates, strict=True)})
        fits.append((round(residual, 2), len(fits), rate, np.abs(shares @ rates - 1).max()))
    return min(fits)[2:]


def write_table(cpu, source, measurements):
    groups = defaultdict(list)
    for kernel, arithmetic, nanoseconds in measurements:
        work = work_of(kernel.op)
        form = forms_of(kernel, work, XNNPACK.is_delegated(kernel), arithmetic)[0]
        groups[form, work.names[0]].append((work, nanoseconds))
    table, rows = defaultdict(dict), []
    for (form, name), cases in sorted(groups.items()):
        rate, error = fit(*zip(*cases, strict=True))
        entry = {key: value for key, value in rate._asdict().items() if value != Rate._field_defaults[key]}
        table[form][name] = entry
        if name in STANDS_FOR and "undelegated" not in form:
            table[form][STANDS_FOR[name]] = entry
        rows.append({"form": form, "operator": name, "cases": len(cases), "worst error": f"{error:.0%}"})
    print_table("How well the rates fit", rows)
    text = json.dumps({"measured": source, "rates": table}, indent=2)
    one_line_each = text.replace("{\n        ", "{").replace(",\n        ", ", ").replace("\n      }", "}")
    (ROOT / f"qtool/targets/cpus/{cpu}.json").write_text(one_line_each + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cpu", choices=[name for name in CPU_NAMES if name != GENERIC], help="whose table to write")
    parser.add_argument("--emulate", choices=cycles.CORES, help="count cycles on this core, and time nothing")
    arguments = parser.parse_args()
    cpu, core = resolve_cpu(arguments.cpu), arguments.emulate
    where = f"cycles of an emulated {core}" if core else f"times on one {platform.machine()} core"
    nanoseconds = (lambda jobs: cycles.nanoseconds(core, jobs)) if core else time_here
    write_table(cpu, f"LiteRT {version('ai-edge-litert')}, {where}.", measure(nanoseconds, cpu == WITH_FLOAT16))


if __name__ == "__main__":
    main()
