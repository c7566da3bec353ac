import shutil
import subprocess

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from circle_schema import circle

import qtool
from qtool.formats import writer
from qtool.model import Quantization, Tensor
from qtool.model.origins import stored_origins
from tests.support import bindings, format_models, litert
from tests.support.builder import Builder
from tests.support.paths import SAMPLES

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

# Prints the array, and fails if it is misaligned or if the resolver gets another number of operators than it expects.
PROGRAM = """
#include <cstdint>
#include <cstdio>
#include "digits.h"
#include "digits_resolver.h"
#define METHOD(name) int Add##name() { ++count; return 0; }
struct Resolver {
  unsigned count = 0;
  METHOD(Add) METHOD(Conv2D) METHOD(FullyConnected) METHOD(MaxPool2D) METHOD(Mean) METHOD(Mul) METHOD(Reshape)
  METHOD(Rsqrt) METHOD(Softmax) METHOD(SquaredDifference) METHOD(Sub)
} resolver;
int main() {
  fwrite(digits_data, 1, digits_size, stdout);
  return uintptr_t(digits_data) % 16 || !digits_add_operators(resolver) || resolver.count != digits_operator_count;
}
"""


def assert_same_outputs_after_circle(cli, original, folder, samples):
    there = cli("convert", original, "-o", folder / "m.circle", "--json").report
    back = cli("convert", folder / "m.circle", "-o", folder / "m.tflite", "--json").report
    assert (there["output"]["format"], there["proof"], back["proof"]) == ("circle", "read back", "loaded")
    assert circle.Model.Model.ModelBufferHasIdentifier((folder / "m.circle").read_bytes(), 0)
    assert back["output"]["bytes"] == (folder / "m.tflite").stat().st_size
    np.testing.assert_array_equal(litert.run(folder / "m.tflite", [samples]), litert.run(original, [samples]))


def test_to_circle_and_back(cli, tmp_path):
    assert_same_outputs_after_circle(cli, SAMPLES / "digits.tflite", tmp_path, np.load(SAMPLES / "digits_test.npy")[:8])


def test_kws_to_circle_and_back(cli, shared, tmp_path):
    samples = np.random.default_rng(0).normal(0, 10, (8, 49, 10, 1))
    assert_same_outputs_after_circle(cli, shared / "corpus/kws/model.tflite", tmp_path, samples)


def test_onert_runs_what_we_write(cli, tmp_path):
    onert = pytest.importorskip("onert")
    assert cli("convert", SAMPLES / "digits.tflite", "-o", tmp_path / "m.circle").code == 0
    x = np.load(SAMPLES / "digits_test.npy")[:1]
    [scores] = onert.infer.session(str(tmp_path / "m.circle")).infer([x])
    np.testing.assert_allclose(scores, litert.run(SAMPLES / "digits.tflite", [x])[0][0], atol=1e-5)


def test_int16_weights_for_one_come_with_a_warning_of_the_litert_that_miscomputes_them(cli, tmp_path):
    b = Builder()
    model, data = b.model(b.dense(b.input((1, 16)), 16)), b.samples()
    qtool.save(model, tmp_path / "float.tflite")
    qtool.quantize(model, data, target="one", mode="int16", output=tmp_path / "m.circle")

    converted = cli("convert", tmp_path / "m.circle", "-o", tmp_path / "m.tflite")

    assert converted.code == 0
    assert "LiteRT 2.4 or later" in converted.err
    assert "runtime-version" in [finding["rule"] for finding in qtool.check(tmp_path / "m.tflite")["findings"]]
    assert cli("convert", tmp_path / "m.tflite", "-o", tmp_path / "back.circle").err == ""
    expected, actual = (litert.run(tmp_path / name, data) for name in ("float.tflite", "m.tflite"))
    is_wrong = litert.sqnr(expected, actual) < 40
    assert is_wrong == litert.has_fault("FULLY_CONNECTED", "16c")


@pytest.mark.xfail(litert.has_fault("FULLY_CONNECTED", "16c"), reason="wrong on this LiteRT", strict=True)
def test_a_result_for_one_that_narrows_int16_to_uint8_runs_as_tflite(cli, tmp_path):
    b = Builder()
    wide = b.op("MUL", [b.dense(b.input((1, 16)), 16), b.weights(16)], name="wide")
    model, data = b.model(b.dense(wide, 4)), b.samples()
    qtool.save(model, tmp_path / "float.tflite")
    recipe = {"schema": "recipe", "version": 1, "rules": [{"tensor": "wide", "precision": "int16"}]}
    result = qtool.quantize(model, data, target="one", recipe=recipe, output=tmp_path / "m.circle")
    assert ("int16", "uint8") in [(op.operand(0).dtype, op.outputs[0].dtype) for op in result.model.operators()]
    assert cli("convert", tmp_path / "m.circle", "-o", tmp_path / "m.tflite").code == 0
    expected, actual = (litert.run(tmp_path / name, data) for name in ("float.tflite", "m.tflite"))
    assert litert.sqnr(expected, actual) > 30.5

    def origins(name):
        return {t.name: origin[:2] for t, origin in stored_origins(qtool.load(tmp_path / name)).items()}

    assert origins("m.tflite") == origins("m.circle")


def test_narrowing_in_two_steps_rounds_once(tmp_path):
    b = Builder()
    narrow = b.op("QUANTIZE", [wide := b.input((1, 65536), "int16")], dtype="uint8")
    wide.quantization, narrow.quantization = Quantization.per_tensor(1 / 64), Quantization.per_tensor(3, 37)
    model, codes = b.model(narrow), np.arange(-32768, 32768, dtype=np.int16)
    model.format = "circle"
    qtool.save(model, tmp_path / "m.tflite")
    runtime = Interpreter(model_path=str(tmp_path / "m.tflite"))
    runtime.allocate_tensors()
    runtime.set_tensor(0, codes[None])
    runtime.invoke()
    exact = np.clip(codes / 192 + 37, 0, 255)
    assert np.abs(runtime.get_tensor(1)[0] - exact).max() < 0.51
    assert len(model.graphs[0].operators) == 1


def with_tensor(dtype, format):
    model = format_models.convolutional()
    model.graphs[0].tensors.append(Tensor("odd", (32,), dtype))
    model.format = format
    return model


@pytest.mark.parametrize(
    ("model", "output", "words"),
    [
        (format_models.normalizing_circle(), "out.tflite", ["TFLite cannot hold", "INSTANCE_NORM", "RMS_NORM"]),
        (with_tensor("ggml_q4_0", "circle"), "out.tflite", ["ggml_q4_0", "'odd'"]),
        (with_tensor("int2", "tflite"), "out.circle", ["Circle cannot hold", "int2"]),
    ],
)
def test_what_the_other_format_cannot_hold_is_named(cli, tmp_path, model, output, words):
    qtool.save(model, source := tmp_path / "model")
    outcome = cli("convert", source, "-o", tmp_path / output, "--json")
    assert outcome.code == 3
    assert all(word in outcome.report["error"]["message"] for word in words)
    assert list(tmp_path.iterdir()) == [source]


def test_uint4_gets_each_formats_own_number(cli, tmp_path):
    qtool.save(with_tensor("uint4", "tflite"), tmp_path / "m.tflite")
    assert cli("convert", tmp_path / "m.tflite", "-o", tmp_path / "m.circle").code == 0
    assert [bindings.unpack(tmp_path / name).subgraphs[0].tensors[-1].type for name in ("m.tflite", "m.circle")] == [
        20,
        -1,
    ]


def test_a_result_that_litert_refuses_is_not_written(cli, tmp_path):
    b = Builder()
    qtool.save(b.model(b.op("ADD", [b.input((1, 2)), b.input((1, 2), "int32")])), tmp_path / "m.circle")
    outcome = cli("convert", tmp_path / "m.circle", "-o", tmp_path / "m.tflite")
    assert (outcome.code, (tmp_path / "m.tflite").exists()) == (3, False)
    assert "LiteRT cannot load it" in outcome.err


def test_an_unknown_extension_is_wrong_usage(cli, tmp_path):
    assert cli("convert", SAMPLES / "digits.tflite", "-o", tmp_path / "m.onnx").code == 2


@needs_compiler
def test_the_array_links_and_holds_the_model(cli, tmp_path):
    report = cli("convert", SAMPLES / "digits.tflite", "-o", tmp_path / "digits.cc", "--json").report
    assert (report["output"]["array"], len(report["files"]), report["warnings"]) == ("digits_data", 3, [])
    (tmp_path / "main.cc").write_text(PROGRAM)
    subprocess.run(["g++", "-Wall", "-Werror", "main.cc", "digits.cc", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "main"]) == (SAMPLES / "digits.tflite").read_bytes()


@needs_compiler
def test_hostile_names_stay_text(cli, tmp_path):
    hostile = '*/ "\n#error injected\r\u2028??/\\'
    b = Builder()
    model = b.model(b.op("CUSTOM", [b.input((1, 2), name=hostile)], name=hostile))
    model.graphs[0].operators[0].custom_code = hostile
    qtool.save(model, tmp_path / "m.tflite")
    report = cli("convert", tmp_path / "m.tflite", "-o", tmp_path / "8-bit 모델.CPP", "--json").report
    assert report["output"]["array"] == "model_8_bit_data"
    assert "TFLite Micro refuses" in report["warnings"][0]
    for path in report["files"]:
        command = ["g++", "-std=c++11", "-fsyntax-only", "-Wall", "-Werror", "-include", path, "-x", "c++", "-"]
        subprocess.run(command, input=b"", check=True)


def test_the_array_never_holds_offset_buffers(cli, tmp_path, monkeypatch):
    inline_size = qtool.save(format_models.convolutional(), tmp_path / "inline.tflite")
    with monkeypatch.context() as patch:
        patch.setattr(writer, "MAX_FLATBUFFER_BYTES", 2000)
        qtool.save(format_models.convolutional(), tmp_path / "offsets.tflite")
    assert cli("convert", tmp_path / "offsets.tflite", "-o", tmp_path / "m.cc").code == 0
    assert f"m_size = {inline_size};" in (tmp_path / "m.cc").read_text()


def test_no_file_of_the_array_is_written_unless_all_can_be(cli, tmp_path):
    (tmp_path / "m.h").mkdir()
    assert cli("convert", SAMPLES / "digits.tflite", "-o", tmp_path / "m.cc").code == 3
    assert list(tmp_path.iterdir()) == [tmp_path / "m.h"]


def test_only_a_header_that_qtool_wrote_is_replaced(cli, tmp_path):
    command = "convert", SAMPLES / "digits.tflite", "-o", tmp_path / "main.cc"
    assert cli(*command).code == cli(*command).code == 0
    (tmp_path / "main.h").write_text("void setup(void);")
    outcome = cli(*command)
    assert (outcome.code, (tmp_path / "main.h").read_text()) == (3, "void setup(void);")
    assert "main.h: this is not a header that qtool wrote" in outcome.err
