"""Random calls that reach every kernel, with values where integers and floats break.

Each case takes a generator and a shape, and returns a call that gives one array or a tuple of them.
"""

import re
from unittest import mock

import numpy as np

import qtool.numerics.products
from qtool import numerics as qn
from qtool.numerics import statistics
from qtool.numerics.arrays import LIMITS, storage
from qtool.numerics.conversion import SATURATE_TYPES
from qtool.numerics.products import MAX_OTHER, column_products, tap_products
from qtool.numerics.requantization import ROUNDINGS
from qtool.numerics.substitution import factor_and_invert, round_with_feedback
from tests.support.paths import ROOT

SIGNATURES = dict(re.findall(r'KERNEL\((\w+), "(.*)"\)', (ROOT / "qtool/kernels/c/table.h").read_text()))
LENGTHS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 71, 127, 129, 257]
ODD_FLOATS = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-45, -1e-40, 3.4e38, -3.4e38, 0.49999997, 2**31, 65520]


def pick(random, choices):
    return list(choices)[random.integers(len(choices))]


def mixed(random, shape, *pools):
    """Values from one pool, or from all of them."""
    chosen = random.integers(len(pools), size=shape if random.random() < 0.5 else ())
    return np.choose(chosen, [np.broadcast_to(pool, shape) for pool in pools])


def floats(random, shape):
    ordinary = random.normal(size=shape) * 10 ** random.uniform(-6, 6)
    ties = random.integers(-600, 600, shape) / 2
    rare = np.where(random.random(shape) < 0.05, random.choice(ODD_FLOATS, shape), ordinary)
    any_bits = random.integers(2**32, size=shape, dtype=np.uint32).view(np.float32)
    pools = [pool.astype(np.float32) for pool in (ordinary, ties, rare, random.choice([0.0, -0.0], shape))]
    return laid_out(random, mixed(random, shape, *pools, any_bits))


def whole(random, shape, dtype, bits=None):
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if bits else LIMITS[dtype]
    anywhere = random.integers(low, high, shape, endpoint=True)
    any_size = anywhere >> random.integers(high.bit_length(), size=shape)
    near_powers = random.choice([-1, 1], shape) << random.integers(high.bit_length(), size=shape)
    near_powers += random.integers(-1, 2, shape)
    values = mixed(
        random, shape, anywhere, any_size, near_powers, random.choice([low, high], shape), anywhere % 512 - 256
    )
    return laid_out(random, np.asarray(np.clip(values, low, high), storage(dtype)))


def laid_out(random, values):
    """The same values: contiguous, strided, unaligned, in Fortran order or big-endian."""
    layout, values = random.integers(8), np.asarray(values)
    if layout == 0 and values.ndim:
        return np.repeat(values, 2, axis=-1)[..., ::2]
    if layout == 1:
        return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)
    if layout == 2:
        return values.copy(order="F")
    return values.astype(values.dtype.newbyteorder(">")) if layout == 3 else values


def scales(random, shape):
    """Powers of two make ties; the rest spans every shift."""
    ordinary, extreme = 10 ** random.uniform(-4, 0.5, shape), 2 ** random.uniform(-45, 40, shape)
    return mixed(random, shape, 2.0 ** random.integers(-12, 3, shape), ordinary, extreme)


def channels_or_one(random, count):
    return (count,) if random.random() < 0.6 else ()


def some_bounds(random, dtype):
    return pick(random, [None, tuple(sorted(whole(random, (2,), dtype).tolist()))])


def some_params(random, shape, dtype):
    axis = int(random.integers(-len(shape), len(shape)))
    entries = channels_or_one(random, shape[axis])
    return qn.QuantParams(scales(random, entries), whole(random, entries, dtype), dtype, axis)


def quantize(random, shape):
    dtype, rounding = pick(random, ["int8", "uint8", "int16", "int4"]), pick(random, ["away", "even", "xnnpack"])
    x, params, bounds = floats(random, shape), some_params(random, shape, dtype), some_bounds(random, dtype)
    return lambda: qn.quantize(x, params, rounding, bounds=bounds)


def dequantize(random, shape):
    dtype = pick(random, ["int8", "uint8", "int16"])
    codes, params = whole(random, shape, dtype), some_params(random, shape, dtype)
    return lambda: qn.dequantize(codes, params)


def rows(random, shape):
    dtype, source = pick(random, ["int8", "uint8"]), pick(random, ["float32", "float16", "bfloat16"])
    x = qn.saturate(floats(random, shape), "float16") if random.random() < 0.3 else floats(random, shape)

    def call():
        codes, params = qn.quantize_rows(x, dtype, source)
        return codes, *params[:3], qn.dequantize(codes, params)

    return call


def requantize(random, shape):
    dtype, rounding = pick(random, ["int8", "uint8", "int16"]), pick(random, [*ROUNDINGS, "wide", "float64"])
    long = ROUNDINGS[rounding].accumulator_bits > 32 and random.random() < 0.6
    acc = whole(random, shape, "int64", pick(random, [48, 64])) if long else whole(random, shape, "int32")
    bias = pick(random, [None, whole(random, shape[-1:], "int64", 48 if long else 32)])
    scale, zero_point = scales(random, channels_or_one(random, shape[-1])), whole(random, (), dtype)
    bounds = some_bounds(random, dtype)
    return lambda: qn.requantize(acc, scale, zero_point, dtype, rounding, bias, bounds)


def output_stage(random, shape):
    kind, entries = pick(random, ["fixedpoint", "scale", "float"]), channels_or_one(random, shape[-1])
    dtype = pick(random, ["int8", "uint8"] if kind == "scale" else ["int8", "uint8", "int16"])
    multiplier = scales(random, entries) if kind == "float" else whole(random, entries, "int32")
    shift = 0 if kind == "float" else random.integers(-40, 70, entries) // pick(random, [1, 4])
    offset = int(whole(random, (), pick(random, [dtype, dtype, "int32"])))
    stage = qn.OutputStage(kind, multiplier, shift, offset, dtype, some_bounds(random, dtype))
    acc, bias = whole(random, shape, "int32"), pick(random, [None, whole(random, shape[-1:], "int32")])
    return lambda: stage.run(acc, bias)


def saturate(random, shape):
    source, dtype = pick(random, ["int8", "uint8", "int16", "int32", "int32"]), pick(random, SATURATE_TYPES)
    x = floats(random, shape) if random.random() < 0.5 else whole(random, shape, source)

    def call():
        result = qn.saturate(x, dtype)
        return result.view(f"u{result.itemsize}") if "16" in dtype else result  # A NaN's bits count here.

    return call


def rsqrt_of_reals(random, shape):
    x, runtime = floats(random, shape), pick(random, ["litert", "exact"])
    return lambda: qn.rsqrt(x, runtime=runtime)


def rsqrt_of_codes(random, shape):
    """Long enough for the tables."""
    dtype, channels = ("int16" if random.random() < 0.05 else "int8"), pick(random, [1, 1, 3])
    codes = whole(random, (256 ** np.dtype(dtype).itemsize + shape[-1], channels), dtype)
    params = [qn.QuantParams(10 ** random.uniform(-3, -1, channels), 0, dtype) for _ in range(2)]
    if dtype == "int8":
        return lambda: qn.rsqrt(codes, *params, "onert-micro")
    return lambda: qn.rsqrt(np.maximum(codes, 0), *params, "tflite-micro")


def extremes(random, shape):
    x = floats(random, (shape[0] * pick(random, [1, 40]), shape[-1]))
    return lambda: (*statistics.min_max(x), *statistics.row_min_max(x), *statistics.column_min_max(x))


def histogram(random, shape):
    x, bins, ends = floats(random, shape), pick(random, [1, 7, 2048]), floats(random, (2,))

    def call():
        counts = np.arange(bins)
        statistics.add_histograms([x], [np.sort(ends)], [counts])
        return counts

    return call


def products(random, shape):
    groups, rows = int(random.integers(1, 4)), pick(random, [0, 1, 2, 7, 257, 530])
    leading = min(shape[-1], 131)
    matrices = random.integers(-MAX_OTHER, MAX_OTHER, (groups, rows, leading + random.integers(1, 40)), np.int16)
    matrices[..., :leading] = mixed(random, (groups, rows, leading), matrices[..., :leading] // 9, 255, -255)

    def call():
        with mock.patch.object(qtool.numerics.products, "_FEW_PRODUCTS", np.inf):  # or some paths would use NumPy
            return column_products(matrices, leading)

    return call


def products_by_channel(random, shape):
    channels, taps, extra = min(max(shape[-1], 1), 131), pick(random, [1, 4, 9]), pick(random, [0, 1, 3])
    dtype, counts = pick(random, ["int8", "uint8", "int16", "float32"]), [pick(random, [0, 1, 24, 50]) for _ in "ab"]
    pixels = [random.uniform(-300, 300, (7, channels)).astype(np.float32) for _ in counts]
    pixels = pixels if dtype == "float32" else [values.astype(np.int16).astype(dtype) for values in pixels]
    tables = [random.integers(-1, 7, (rows, taps), np.int32) for rows in counts]
    results = [random.standard_normal((rows, extra, channels), np.float32) for rows in counts]
    origin = random.standard_normal(channels, np.float32)
    return lambda: tap_products(pixels, tables, results, origin, 3)


def feedback(random, shape):
    groups, rows, width = int(random.integers(1, 4)), pick(random, [1, 2, 9, 63, 64]), min(shape[-1], 131)
    wanted, aims = random.normal(0, 4, (2, groups, rows, width))
    sizes, shares = pick(random, [0.5, 0.37]) + np.zeros_like(wanted), random.normal(0, 0.2, (groups, rows, rows))
    aims = mixed(random, aims.shape, aims, 0.25, -0.75, 0.0, np.inf)
    high = random.integers(1, 20, (groups, width))
    return lambda: round_with_feedback(wanted, aims, sizes, shares, (-high - 1, high))


def factors(random, _):
    size = pick(random, [1, 2, 9, 33, 63, 64])
    rows = random.standard_normal((random.integers(1, 4), 2 * size, size), np.float32)
    matrices = rows.mT @ rows
    return lambda: factor_and_invert(matrices)


CASES = [
    quantize,
    dequantize,
    rows,
    requantize,
    output_stage,
    saturate,
    rsqrt_of_reals,
    rsqrt_of_codes,
    extremes,
    histogram,
    products,
    products_by_channel,
    feedback,
    factors,
]


def calls(case, rounds, seed=0):
    """(a label, a call), for every length around the vector widths."""
    for round_ in range(rounds):
        for length in LENGTHS:
            random = np.random.default_rng([seed, round_, length])
            leading = pick(random, [(), (1,), (3,), (5, 2), (0,), (9,)])
            yield f"seed {seed}, round {round_}, length {length}", case(random, (*leading, length))
