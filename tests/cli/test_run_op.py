import shutil
import subprocess

import numpy as np
import pytest

from qtool import numerics as qn
from tests.support.one_operator import one_operator, quantized

INPUTS, OUTPUTS = qn.QuantParams(0.02, -100), qn.QuantParams(0.03, -128)
PARAMETERS = "--input-scale 0.02 --input-zero-point -100 --output-scale 0.03 --output-zero-point -128"


@pytest.fixture
def run_op(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line, *more: cli("run-op", *line.split(), *more)


@pytest.mark.parametrize(
    ("line", "results"),
    [
        ("rsqrt 4 0 -1 -inf 1e-2", [0.5, "inf", "nan", "nan", 10]),
        ("rsqrt 2 3 --codes --input-scale 1 --output-scale 0.01", [71, 58]),
        ("rsqrt 2 3 --input-scale 1 --output-scale 0.01 --runtime onert-micro", [70, 57]),
        ("rsqrt 4 4 16 16 --input-scale 1,2 --output-scale 0.01,0.05", [50, 10, 25, 5]),
        ("rsqrt 1 4 --input-zero-point -128 --output-zero-point 0", [127, 64]),
        ("requantize -6 6 0x10 --scale 0.25", [-2, 2, 4]),
        ("requantize -6 6 --scale 0.25 --rounding single --zero-point 3 --dtype uint8", [2, 5]),
        ("requantize 10 10 20 20 --scale 0.5,0.1 --bias 2,-10 --max 9", [6, 0, 9, 1]),
        ("requantize 100 -100 --multiplier 0x40000000 --right-shift 1 --zero-point -3 --min -20", [22, -20]),
        ("requantize 100 --multiplier 1073741824 --right-shift -3 --dtype int16", [400]),
        ("requantize 1000 --multiplier 3 --right-shift 4 --stage scale --zero-point -900", [18]),
        ("requantize -1 --multiplier 0.5 --stage float --zero-point 10", [10]),
        ("requantize 1099511627776 --scale 1e-9 --rounding wide --dtype int16", [1100]),
        ("quantize -1.25 1.25 --scale 0.5 --zero-point 1", [-2, 4]),
        ("quantize -1 0 3", [-128, -64, 127]),
        ("dequantize -128 127 --scale 0.5 --zero-point -128", [0, 127.5]),
        ("params -1 0 3 --scheme one --dtype uint8", [0, 64, 255]),
        ("params -1 0 4 --symmetric", [-32, 0, 127]),
        ("params {{0,1},{-2,0}} --scheme xnnpack --source bfloat16", [-128, 127, -128, 127]),
        ("saturate 300 -2.5 nan --dtype int8", [127, -2, 0]),
        ("saturate 2147483647 --dtype int32", [2147483647]),
        ("multiplier 0.75", [1610612736]),
    ],
)
def test_results(run_op, line, results):
    assert run_op(line, "--json").report["results"] == results
    shown = run_op(line)
    assert shown.code == 0
    assert str(results[-1]) in shown.out.split()
    assert max(map(len, shown.out.splitlines())) <= 80


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("rsqrt -1 4 --dtype int8", 2, "LiteRT fails"),
        ("requantize 100 --scale 1/256", 2, "'1/256' is not a number"),
        ("rsqrt 1 --codes", 2, "need --input-scale"),
        ("rsqrt 200 --codes --input-scale 1", 2, "200 is outside int8"),
        ("rsqrt 1 --input-scale 0", 2, "positive and finite"),
        ("rsqrt 1 --input-scale 1 --dtype float32", 2, "neither codes nor"),
        ("rsqrt 1 --op 3", 2, "needs --model"),
        ("rsqrt --model absent.tflite", 3, "absent.tflite"),
        ("rsqrt 1 --runtim all", 2, "--runtime"),
        ("rsqrt 1 two", 2, "'two' is not a number"),
        ("requantize 1", 2, "either --scale"),
        ("requantize --scale 1", 2, "no values"),
        ("requantize 1.5 --scale 1", 2, "not a whole number"),
        ("requantize 1 --scale 1 --right-shift 2", 2, "--right-shift cannot be used with --scale"),
        ("requantize 1 --scale 1 --zero-point 300", 2, "300 is outside int8"),
        ("requantize 1 2 --scale {{1,2},{3,4}}", 2, "one row or one column"),
        ("requantize 1 --scale absent.npy", 3, "absent.npy"),
        ("requantize 1 2 3 --multiplier 1 --bias 1,2", 2, "each of the 3 channels"),
        ("requantize 1 --multiplier 1 --min 5 --max 4", 2, "lower bound 5"),
        ("requantize 1 --multiplier 1 --stage scale --dtype int16", 2, "only int8 or uint8"),
        ("dequantize 1", 2, "needs --scale"),
        ("params 1 inf", 2, "finite"),
        ("saturate 1 --input x.npy", 2, "not both"),
        ("saturate 1 -o x.png", 2, ".npy, .bin, .txt, .h"),
        ("saturate 1 -o absent/x.npy", 3, "absent"),
        ("multiplier -1", 2, "positive and finite"),
    ],
)
def test_errors_name_the_cause(run_op, line, code, cause):
    outcome = run_op(line, "--json")
    assert outcome.code == code
    assert cause in outcome.report["error"]["message"]


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("requantize 1 --scale 2 --rounding precise", "XNNPACK defines precise only"),
        ("requantize 2147483647 --scale 0.1 --bias 1", "sums overflow 32 bits"),
        ("requantize 2000000000 --scale 4", "left shifts overflow"),
        ("requantize 70000 --multiplier 70000 --stage scale", "products overflow"),
        ("requantize 1 --multiplier 1 --stage scale --min 3 --max 3", "Equal bounds"),
        ("requantize 1 --multiplier 1 --max 300", "may wrap it"),
        ("requantize 1 --multiplier 1 --dtype int16 --zero-point 2", "ignores the zero point"),
        ("requantize 5000000000 --scale 1e-8 --rounding all", "Only wide and float64"),
        ("rsqrt 1 --dtype int16 --runtime all", "onert-micro has no int16"),
        ("quantize 999 --scale 1", "saturated"),
        ("params 1 nan --scheme xnnpack", "carry no information"),
    ],
)
def test_nothing_undefined_passes_silently(run_op, line, warning):
    outcome = run_op(line)
    assert outcome.code == 0
    assert warning in outcome.err


def test_the_steps_of_a_few_accumulators(run_op):
    report = run_op("requantize 1000 --scale 0.0123 --bias 5 --zero-point -3 --json").report
    assert report["steps"] == {
        "accumulator": [1000],
        "plus_bias": [1005],
        "high_multiply": [791],
        "shift": [12],
        "offset": [9],
    }
    assert (report["parameters"]["multiplier"], report["parameters"]["right_shift"]) == (1690499128, 6)


def test_all_marks_where_the_variants_differ(run_op):
    assert "-6 -2 -1* -1* -1* -2 -2 -2 -1*" in " ".join(run_op("requantize -6 --scale 0.25 --rounding all").out.split())
    variants = run_op("rsqrt -1 2 --input-scale 1 --output-scale 0.01 --runtime all --json").report["variants"]
    assert variants["litert"] == variants["exact"] == {"results": [None, 71], "differences": 0}
    assert variants["onert-micro"] == {"results": [-128, 70], "differences": 2}


def test_rsqrt_alone_shows_an_example_in_which_runtimes_differ(run_op):
    assert "onert-micro in" in run_op("rsqrt").out


def test_parameters_alone_give_the_whole_table(run_op):
    outcome = run_op(f"rsqrt {PARAMETERS} -o table.npy --json")
    expected = qn.rsqrt(np.arange(-100, 128), INPUTS, OUTPUTS).tolist()
    assert outcome.report["results"] == [None] * 28 + expected
    assert np.load("table.npy").tolist() == [0] * 28 + expected
    assert run_op(f"rsqrt {PARAMETERS}").out.count("fails") == 28


def test_integer_files_are_codes_and_float_files_real_numbers(run_op):
    np.save("codes.npy", np.int8([-50, 100]))
    np.save("reals.npy", [1.0, 4.0])
    for name in ("codes", "reals"):
        assert run_op(f"rsqrt --input {name}.npy {PARAMETERS} --json").report["results"] == [-95, -111]


@pytest.mark.parametrize(("format", "runtime"), [("tflite", "litert"), ("circle", "onert-micro")])
def test_parameters_from_a_model(run_op, tmp_path, format, runtime):
    content = one_operator("RSQRT", quantized("x", (4,), INPUTS), quantized("y", (4,), OUTPUTS), format=format)
    (tmp_path / "model").write_bytes(content)
    expected = run_op(f"rsqrt {PARAMETERS} --runtime {runtime} --json").report["results"]
    for choice in ("", "--op 0", "--op y"):
        report = run_op(f"rsqrt --model model {choice} --json").report
        assert (report["runtime"], report["results"]) == (runtime, expected)
    assert "  0  y" in run_op("rsqrt --model model --op other").err.splitlines()
    assert run_op("rsqrt --model model --dtype int16").code == 2


@pytest.mark.parametrize("suffix", ["npy", "bin", "txt", "h", "NPY"])
@pytest.mark.parametrize(
    "line",
    [
        "requantize --scale 0.1,0.2,0.3",
        "rsqrt --dtype float32",
        "saturate --dtype bfloat16",
        "saturate --dtype float16",
    ],
)
def test_each_output_format_reads_back_as_the_expected_result(run_op, line, suffix):
    np.save("in.npy", np.arange(-1, 59).reshape(20, 3) * 7)
    assert run_op(f"{line} --input in.npy -o out.{suffix}").code == 0
    assert run_op(f"{line} --input in.npy --expect out.{suffix} --json").report["expect"]["differences"] == 0


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_headers_compile(run_op, tmp_path):
    run_op("rsqrt 4 0 -1 1e30 -o 1st.h")
    run_op("saturate -300 5 -o int.h")
    main = "int main(void) { return values_1st_data[0] != 0.5f || int_data[0] != -128; }"
    (tmp_path / "main.c").write_text(f'#include "1st.h"\n#include "int.h"\n{main}')
    subprocess.run(["cc", "-Wall", "-Werror", "main.c", "-o", "main"], check=True)
    subprocess.run([tmp_path / "main"], check=True)


def test_expect_shows_the_differences_and_the_rule_that_would_match(run_op):
    acc = np.arange(-400, 400, dtype=np.int32)
    acc.tofile("acc.bin")
    np.savetxt("device.txt", qn.requantize(acc, 0.25, rounding="fp32"), "%d")
    for form in ("--scale 0.25", "--multiplier 1073741824 --right-shift 1"):
        outcome = run_op(f"requantize --input acc.bin {form} --expect device.txt")
        assert outcome.code == 1
        assert "at [6]: expected -98, computed -99" in outcome.out
        assert "would match: fp32." in outcome.out
    assert run_op("requantize --input acc.bin --scale 0.25 --rounding fp32 --expect device.txt").code == 0
    assert "has 800 values, and the result has 1" in run_op("requantize 1 --scale 0.25 --expect device.txt").out


def test_a_file_of_other_than_real_numbers_is_named(run_op):
    np.save("complex.npy", [1j])
    outcome = run_op("saturate 1 --expect complex.npy")
    assert (outcome.code, "complex.npy" in outcome.err) == (3, True)


def test_an_input_is_never_replaced(run_op):
    np.save("bias.npy", [1])
    assert run_op("requantize 9 --scale 1 --bias bias.npy -o bias.npy").code == 3
    assert np.load("bias.npy").tolist() == [1]


def test_a_long_input_is_cut_short_on_screen_but_not_in_the_file(run_op):
    np.save("acc.npy", np.arange(70000, dtype=np.int32))
    assert "16 of 70,000 values" in run_op("requantize --input acc.npy --scale 0.001").out
    assert run_op("requantize --input acc.npy --scale 0.001 -o out.npy").code == 0
    assert np.load("out.npy")[-1] == 70


def test_a_pasted_c_array(run_op):
    pasted = "const int32_t acc[3] = { 0x10, -8, /* last */ 0xfffffffc };"
    assert run_op("requantize --scale 0.25 --json", pasted).report["results"] == [4, -2, -1]
