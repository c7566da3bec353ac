"""The outputs of the real implementations, on every kernel path. Masks leave out only undefined cases."""

import numpy as np
import pytest

from qtool import numerics as qn
from qtool.errors import UsageError
from qtool.numerics import rounding
from qtool.numerics.arrays import LIMITS
from qtool.numerics.dynamic import SOURCES, dynamic_codes
from qtool.numerics.rsqrt_codes import inverse_sqrt_multiplier
from tests.support.kernel_paths import assert_same

equal = np.testing.assert_array_equal
on_every_path = pytest.mark.usefixtures("every_path")
TYPES = ["uint8", "int8", "int16"]


def groups(*keys):
    """(the keys' values, the rows that have them), so that one call can take each row as a channel."""
    values, which = np.unique(np.column_stack(keys), axis=0, return_inverse=True)
    return [(row.tolist(), np.flatnonzero(which == index)) for index, row in enumerate(values)]


def fits_int32(values):
    return (values >= -(2**31)) & (values < 2**31)


@pytest.mark.parametrize("kind", range(3))
def test_xnnpack_dynamic_params(golden, kind):
    g = golden("xnnpack_dynamic_params")
    g = {name: values[g["kind"] == kind] for name, values in g.items()}
    params = qn.dynamic_params(g["lo"], g["hi"], source=SOURCES[kind])
    equal(params.zero_point, g["zp"])
    equal(params.scale, g["inv_scale"])
    equal(params.multiplier, g["multiplier"])
    equal(qn.dynamic_params(g["lo"], g["hi"], "uint8", SOURCES[kind]).zero_point, g["zp_u8"])


@on_every_path
@pytest.mark.parametrize("kind", range(3))
def test_rows_get_xnnpacks_parameters(golden, kind):
    g = golden("xnnpack_dynamic_params")
    real_rows = (g["kind"] == kind) & (g["lo"] <= g["hi"])
    _, params = qn.quantize_rows(np.column_stack([g["lo"], g["hi"]])[real_rows], source=SOURCES[kind])
    for ours, name in zip(params, ["inv_scale", "zp", "multiplier"], strict=False):
        equal(ours, g[name][real_rows])


def test_xnnpack_elements(golden):
    g = golden("xnnpack_quantize")
    with np.errstate(all="ignore"):
        defined = ~np.isnan(g["x"] * g["multiplier"])
    equal(g["x86"][defined], g["scalar"][defined])
    for dtype, lift, name in [("int8", 0, "x86"), ("uint8", 128, "x86_u8")]:
        equal(dynamic_codes(g["x"], g["multiplier"], g["zp"].astype(int) + lift, dtype)[defined], g[name][defined])


def test_tflite_static_params(golden):
    g = golden("tflite_static_params")
    for (kind, narrow), rows in groups(g["type"], g["narrow"]):
        params = qn.choose_params(g["lo"][rows], g["hi"][rows], TYPES[kind], narrow=bool(narrow))
        scale = g["choose_scale"][rows].astype(np.float32)
        equal(params.scale, np.where(scale == 0, 1, scale))
        equal(params.zero_point, g["choose_zp"][rows])
    legacy = qn.choose_params(g["lo"], g["hi"], scheme="tflite-legacy")
    equal(legacy.scale, np.where(g["tool_scale"] == 0, 1, g["tool_scale"]))
    equal(legacy.zero_point, g["tool_zp"])


@on_every_path
def test_tflite_rows(golden):
    g = golden("tflite_rows")
    codes, params = qn.quantize_tensor(g["x"], symmetric=True, axis=0)
    equal(params.scale, g["sym_scale"])
    equal(codes, g["sym_q"])
    codes, params = qn.quantize_tensor(g["x"], scheme="tflite-hybrid", axis=0)
    equal(params.scale, g["asym_scale"])
    equal(params.zero_point, g["asym_zp"])
    equal(codes, g["asym_q"])


@on_every_path
def test_tflite_quantize(golden):
    g = golden("tflite_quantize")
    equal(qn.quantize(g["x"], qn.QuantParams(g["scale"], g["zp"])), g["q"])


@pytest.mark.parametrize(("name", "dtype"), [("u8", "uint8"), ("s8", "int8"), ("s16", "int16")])
def test_one_quantizer(golden, name, dtype):
    g = golden("one_quantizer")
    codes, params = qn.quantize_tensor(g["x"], dtype, "one", symmetric=name != "u8", extremes=(g["lo"], g["hi"]))
    equal(params.scale, g[f"{name}_scale"])
    equal(params.zero_point, g.get(f"{name}_zp", 0))
    equal(codes, g[f"{name}_q"])


@on_every_path
@pytest.mark.parametrize("name", ["precise", "fp32", "rndnu", "fp32_s8", "rndnu_s8"])
def test_xnnpack_requantize(golden, name):
    g = golden("xnnpack_requantize")
    rule, (dtype, lift) = name.removesuffix("_s8"), ("int8", -128) if name.endswith("s8") else ("uint8", 0)
    codes = np.empty(len(g["acc"]), int)
    for (zero_point,), rows in groups(g["zp"]):
        codes[rows] = qn.requantize(g["acc"][rows], g["scale"][rows], zero_point + lift, dtype, rule)
    codes = np.clip(codes - lift, g["qmin"], g["qmax"])
    wraps = ~fits_int32(g["acc"] * g["scale"].astype(float))
    defined = {"precise": g["scale"] < 1, "fp32": np.ones_like(wraps), "rndnu": ~wraps}[rule]
    equal(codes[defined] + lift, g[name][defined])
    if rule == "rndnu":
        equal(codes, g["rndnu_neon"])


def test_gemmlowp_primitives(golden):
    g = golden("gemmlowp_primitives")
    equal(rounding.high_multiply(g["a"], g["b"]), g["high_mul"])
    equal(rounding.shift_ties_away(g["a"].astype(np.int64), g["exponent"]), g["divide_pot"])


def test_quantize_multiplier(golden):
    g = golden("tflite_quantize_multiplier")
    equal(qn.quantize_multiplier(g["real"]), (g["multiplier"], g["shift"]))
    equal(qn.quantize_multiplier(g["real"], single_rounding=True), (g["single_multiplier"], g["single_shift"]))


@on_every_path
@pytest.mark.parametrize("dtype", ["int16", "int32"])
@pytest.mark.parametrize(
    ("file", "rule", "name"),
    [
        ("tflite_multiply", "double", "double"),
        ("tflite_multiply", "single", "single"),
        ("tflite_multiply_int64", "wide", "y"),
    ],
)
def test_tflite_multiply(golden, file, rule, name, dtype):
    g = golden(file)
    from_a_scale = g.get(f"{name}_defined", True) & (g["multiplier"] >= 2**30)
    scale = np.ldexp(g["multiplier"], g["shift"].astype(int) - 31)
    codes = qn.requantize(g["x"][from_a_scale], scale[from_a_scale], 0, dtype, rule)
    equal(codes, np.clip(g[name][from_a_scale], *LIMITS[dtype]))


@on_every_path
@pytest.mark.parametrize("name", [f"{bits}_{op}" for bits in ("s8", "s16") for op in ("fc", "fc_pc", "conv_pc")])
def test_which_runtime_uses_which_rule(golden, name):
    g = golden("runtime_requantize")
    i, w, o = g["in_scale"], g["w_scale"], g["out_scale"]
    real, float_product, all_float = i.astype(float) * w / o, (i * w).astype(float) / o, i * w / o
    rules = {
        "s8_fc": [("fp32", all_float), ("up-up", float_product), ("float64", real), ("double", real)],
        "s8_fc_pc": [("fp32", all_float), ("up-up", real), ("float64", real), ("double", real)],
        "s8_conv_pc": [("fp32", all_float), ("up-up", real), ("double", real), ("double", real)],
        "s16_conv_pc": [("wide", real)] * 4,
    }.get(name, [("float64", real)] * 3 + [("wide", real)])
    bits = name.split("_")[0]
    for runtime, (rule, scales) in zip(["default", "builtin", "ref", "tflm"], rules, strict=True):
        for row, scale in enumerate(scales):
            target = (g["s8_out_zp"][row], "int8") if bits == "s8" else (0, "int16")
            equal(qn.requantize(g[f"{bits}_acc"][row], scale, *target, rule), g[f"{name}_{runtime}"][row])


def test_arm_multiplier(golden):
    g = golden("acl_quantize_multiplier")
    usable = (g["real"] > 0) & (g["ignore_epsilon"] == 0)
    stage = qn.OutputStage.from_scale(g["real"][usable])
    equal((stage.multiplier, stage.right_shift), (g["multiplier"][usable], g["shift"][usable]))


@on_every_path
@pytest.mark.parametrize(("file", "kind"), [("acl_fixedpoint", "fixedpoint"), ("acl_quantize_down", "scale")])
def test_arm_output_stage(golden, file, kind):
    g = {name: values.astype(object) for name, values in golden(file).items()}
    bias = g["bias"] * g["has_bias"]
    total, left = g["acc"] + bias, np.maximum(-g["shift"], 0)
    first, last = np.array([LIMITS[TYPES[dtype]] for dtype in g["dtype"]]).T
    if kind == "scale":
        products = (total + g["offset"]) * g["multiplier"] << left
        defined = fits_int32(total) & fits_int32(total + g["offset"]) & fits_int32(products)
    else:
        bounds_off = (g["min_bound"] <= first) & (g["max_bound"] >= last)
        bounds_fit = (g["min_bound"] >= first) & (g["max_bound"] <= last)
        scaled = (total << left) * g["multiplier"] >> (31 + g["shift"] + left)
        defined = fits_int32(total << left) & (bounds_off | bounds_fit)
        defined &= fits_int32(scaled + g["offset"] + 1) & fits_int32(scaled + g["offset"])
    assert defined.mean() > 0.6
    for row in np.flatnonzero(defined):
        bounds = (g["min_bound"][row], g["max_bound"][row])
        stage = qn.OutputStage(
            kind, g["multiplier"][row], g["shift"][row], g["offset"][row], TYPES[g["dtype"][row]], bounds
        )
        assert stage.run([g["acc"][row]], [bias[row]]) == g["body"][row], row


def test_arm_validate(golden):
    g = golden("acl_validate")
    types, kinds = ["uint8", "int8", "int16", "int32", "float32", "unknown"], ["none", "scale", "fixedpoint"]
    # Here the stage's type is the destination's, there is no plain U8, and the float stage works.
    expressible = np.flatnonzero((g["dst_type"] == g["info_type"]) & (g["dst_type"] < 6) & (g["stage"] < 3))
    assert len(expressible) > 1000
    for row in expressible:
        case = {name: int(values[row]) for name, values in g.items()}
        dtype, bounds = types[case["dst_type"]], (case["min_bound"], case["max_bound"])
        bias_shape = (case["bias_rows"], case["bias_len"])[case["bias_rows"] == 1 :]
        bias = None if case["bias_type"] < 0 else np.zeros(bias_shape, types[case["bias_type"]])
        out = np.zeros((3, case["dst_width"]), dtype.replace("unknown", "int8")) if case["dst_width"] else None
        stage = qn.OutputStage(kinds[case["stage"]], 1, 0, 0, dtype, bounds)
        try:
            stage.validate(np.zeros((3, case["width"]), types[case["src_type"]]), bias, out=out)
        except UsageError:
            assert case["result"] != 1, case
        else:
            assert case["result"] == 1, case


@on_every_path
def test_onednn_from_floats(golden):
    g = golden("onednn_from_f32")
    for name, dtype in [("s8", "int8"), ("u8", "uint8"), ("s32", "int32")]:
        assert_same(qn.saturate(g["x"], dtype), g[f"cpu_a64_{name}"])
    equal(qn.saturate(g["x"], "float16").view(np.uint16), g["cpu_f16"])
    equal(qn.saturate(g["x"], "bfloat16").view(np.uint32), g["cpu_bf16"].astype(np.uint32) << 16)


@on_every_path
def test_onednn_from_integers(golden):
    g = golden("onednn_from_int")
    for (kind,), rows in groups(g["kind"]):
        for name, dtype in [("s8", "int8"), ("u8", "uint8"), ("s32", "int32"), ("f32", "float32")]:
            assert_same(qn.saturate(g["x"][rows].astype(["int32", "int8", "uint8"][kind]), dtype), g[name][rows])


RSQRT_RUNTIMES = {"litert": "litert", "tflm": "tflite-micro", "onert_micro": "onert-micro"}


@on_every_path
@pytest.mark.parametrize("name", RSQRT_RUNTIMES)
def test_rsqrt_float32(golden, name):
    g = golden("rsqrt_f32")
    assert_same(qn.rsqrt(g["x"], runtime=RSQRT_RUNTIMES[name]), g[name])


@on_every_path
@pytest.mark.parametrize("name", RSQRT_RUNTIMES)
def test_rsqrt_int8(golden, name):
    g = golden("rsqrt_int8")
    params = [qn.QuantParams(g[f"{port}_scale"], g[f"{port}_zp"]) for port in ("in", "out")]
    codes = np.arange(-128, 128)[:, None]
    runs = (codes >= g["in_zp"]) | (name == "onert_micro")
    results = qn.rsqrt(np.where(runs, codes, 127), *params, RSQRT_RUNTIMES[name])
    equal(results[runs], g[name].T[runs])


@on_every_path
@pytest.mark.parametrize("name", ["litert", "tflm"])
def test_rsqrt_int16(golden, name):
    g = golden("rsqrt_int16")
    params = [qn.QuantParams(g[f"{port}_scale"], 0, "int16", axis=0) for port in ("in", "out")]
    equal(qn.rsqrt(g["x"], *params, RSQRT_RUNTIMES[name]), g[name])


def test_inverse_sqrt_multiplier(golden):
    g = golden("tflite_inv_sqrt")
    equal(inverse_sqrt_multiplier(g["x"]), (g["multiplier"], g["shift"]))
