import io
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tflite
from ai_edge_litert.interpreter import Interpreter
from circle_schema import circle

import qtool
from qtool import formats
from qtool.formats import writer
from qtool.formats.builtins import BUILTINS
from qtool.formats.option_tables import options_layout
from qtool.model import LazyBuffer, MappedBuffer, Operator, Quantization, Tensor
from tests.support import bindings, format_models, litert
from tests.support.builder import Builder
from tests.support.paths import SAMPLES


def plain(value):
    """An object of the bindings as lists and dicts. Whatever is absent or empty becomes None."""
    if hasattr(value, "Pack"):
        fields = {name: plain(field) for name, field in vars(value).items()}
        return fields if any(fields.values()) else None
    if isinstance(value, np.ndarray):
        return value.tobytes() or None
    return ([plain(item) for item in value] if isinstance(value, list) else value) or None


def meaning(path, model_class=tflite.ModelT):
    """Everything in a file, with buffers and operator codes in place of their numbers."""
    model = bindings.unpack(path, model_class)
    for holder in [*(tensor for graph in model.subgraphs for tensor in graph.tensors), *(model.metadata or ())]:
        holder.buffer = model.buffers[holder.buffer].data
    for op in (op for graph in model.subgraphs for op in graph.operators):
        code = model.operatorCodes[op.opcodeIndex]
        op.opcodeIndex = [code.builtinCode or code.deprecatedBuiltinCode, code.customCode, code.version]
        op.builtinOptionsType = plain(op.builtinOptions) and op.builtinOptionsType
    model.metadataBuffer = model.metadataBuffer is not None and [model.buffers[i].data for i in model.metadataBuffer]
    model.buffers = model.operatorCodes = None
    return plain(model)


def outputs(path):
    random = np.random.default_rng(0)
    samples = [random.random((2, *x.shape)).astype(x.dtype) for x in qtool.load(path).graphs[0].inputs]
    return [result.tobytes() for result in litert.run(path, samples, "builtin")]


def attachments(path):
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def assert_survives(path, copy):
    qtool.save(qtool.load(path), copy)
    assert meaning(copy) == meaning(path)
    assert attachments(copy) == attachments(path)


def test_the_sample_survives(tmp_path):
    assert_survives(SAMPLES / "digits.tflite", tmp_path / "copy.tflite")
    assert outputs(tmp_path / "copy.tflite") == outputs(SAMPLES / "digits.tflite")
    assert (tmp_path / "copy.tflite").stat().st_size <= (SAMPLES / "digits.tflite").stat().st_size


def test_the_corpus_survives(shared, tmp_path):
    paths = sorted([*shared.glob("corpus/*/*.tflite"), *shared.glob("traps/*/*.tflite")])
    assert len(paths) > 20
    for path in paths:
        assert_survives(path, tmp_path / "copy.tflite")
        if all(op.kind != "CUSTOM" for op in qtool.load(path).operators()):
            assert outputs(tmp_path / "copy.tflite") == outputs(path), path


def test_samsungs_files_survive(shared, saved):
    paths = sorted(shared.glob("circle/*.circle"))
    assert paths
    for path in paths:
        copy = saved(qtool.load(path), "copy.circle")
        assert meaning(copy, circle.Model.ModelT) == meaning(path, circle.Model.ModelT), path


def test_rare_fields_survive(saved, tmp_path):
    model = bindings.unpack(saved(format_models.sparse((2, 2))[0]))
    graph = model.subgraphs[0]
    model.buffers.append(tflite.BufferT(data=np.arange(3, dtype=np.uint8)))
    model.metadataBuffer, graph.debugMetadataIndex = [len(model.buffers) - 1], 2
    custom = tflite.CustomQuantizationT(custom=[1, 2, 3])
    ranges = tflite.QuantizationParametersT(min=[-1.0], max=[2.0], detailsType=1, details=custom)
    variants = [tflite.VariantSubTypeT(shape=[2, 3], type=9, hasRank=True)]
    graph.tensors.append(tflite.TensorT([1, 2], 0, 0, "state", ranges, True, None, [-1, 2], True, variants))
    model.operatorCodes.append(tflite.OperatorCodeT(32, "Mine", 3))
    op = tflite.OperatorT(len(model.operatorCodes) - 1, [0, -1], [], customOptions=[7, 8], debugMetadataIndex=0)
    op.intermediates, op.mutatingVariableInputs = [len(graph.tensors) - 1], [False, True]
    graph.operators.append(op)
    assert_survives(bindings.pack(model, tmp_path / "rare.tflite"), tmp_path / "copy.tflite")


def test_every_option_of_every_operator_survives(monkeypatch, saved):
    monkeypatch.setattr("qtool.formats.files.validate", lambda model: None)
    examples = {"string": "é", "bytes": b"\0\1", "padding": "VALID", "activation": "RELU6", "dtype": "uint4"}
    model = format_models.branching()
    operators = model.graphs[0].operators = [Operator(kind, [], []) for kind in BUILTINS]
    for op in operators:
        for name, type_name, slot in options_layout(BUILTINS[op.kind].options_tag).fields.values():
            if "subgraph" in type_name:
                op.subgraphs[name + ".0" * type_name.startswith("[")] = model.graphs[2]
            elif name != "quant_spec":
                number = True if "bool" in type_name else slot + 2
                op.options[name] = examples.get(type_name, (number, 0) if type_name.startswith("[") else number)
    copy = qtool.load(saved(model, "all.circle"))
    for op, twin in zip(operators, copy.graphs[0].operators, strict=True):
        twin.options.pop("quant_spec", None)
        assert (twin.kind, twin.options) == (op.kind, op.options)
        assert twin.subgraphs == dict.fromkeys(op.subgraphs, copy.graphs[2])


def test_options_are_read_with_their_defaults(saved):
    assert qtool.load(saved()).graphs[0].operators[0].options == {
        "padding": "SAME",
        "stride_w": 1,
        "stride_h": 1,
        "fused_activation_function": "RELU6",
        "dilation_w_factor": 1,
        "dilation_h_factor": 1,
        "quantized_bias_type": "float32",
    }


def test_writing_is_repeatable_and_aligned(saved):
    first = saved()
    assert saved(qtool.load(first), "second.tflite").read_bytes() == first.read_bytes()
    content = np.fromfile(first, np.uint8)
    model = tflite.Model.GetRootAs(content)
    starts = [model.Buffers(i).DataAsNumpy().ctypes.data - content.ctypes.data for i in range(1, model.BuffersLength())]
    assert {start % 16 for start in starts} == {0}


def test_weights_stay_in_the_file_and_are_streamed(saved, monkeypatch):
    model, file = qtool.load(saved()), io.BytesIO()
    assert {type(tensor.data) for tensor in model.tensors() if tensor.data} == {MappedBuffer}
    weights = model.graphs[0].operators[0].inputs[1]
    values = weights.array()
    weights.data = LazyBuffer(values.nbytes, lambda: iter(values))
    monkeypatch.setattr(LazyBuffer, "read", None)
    assert formats.write(model, file, "tflite") == len(file.getvalue())
    assert file.getvalue() == saved(name="again.tflite").read_bytes()


def test_signatures_and_labels_reach_other_readers(saved):
    path = saved()
    assert Interpreter(str(path)).get_signature_list() == {"classify": {"inputs": ["image"], "outputs": ["scores"]}}
    with zipfile.ZipFile(path) as archive:
        assert archive.read("labels.txt") == b"a\nb\nc\nd\n"


def test_padding_after_the_labels_is_harmless(saved, tmp_path):
    (tmp_path / "padded.tflite").write_bytes(saved().read_bytes() + bytes(100))
    assert list(qtool.load(tmp_path / "padded.tflite").attachments) == ["labels.txt"]


def test_shared_buffers_are_stored_once(saved):
    b = Builder()
    weights = b.constant(b.weights(64, 64))
    path = saved(
        b.model(b.dense(b.dense(b.input((1, 64)), 64, weights=weights), 64, weights=weights.replace(name="w")))
    )
    first, second = (op.inputs[1] for op in qtool.load(path).operators())
    assert first is not second
    assert first.data is second.data
    assert path.stat().st_size < 1.2 * weights.data.nbytes


def test_a_constant_without_elements(saved):
    b = Builder()
    path = saved(b.model(b.op("RESHAPE", [b.input((1, 1)), b.constant([], "int32")], ())))
    assert qtool.load(path).graphs[0].operators[0].inputs[1].array().shape == (0,)
    assert litert.run(path, [np.full((1, 1), 3.0)], "builtin")[0] == 3


def test_subgraphs_can_be_reordered(saved):
    model = format_models.branching()
    expected = outputs(saved(model))
    model.graphs[1:] = model.graphs[:0:-1]
    assert outputs(saved(model, "swapped.tflite")) == expected


@pytest.mark.parametrize("name", ["model.tflite", "model.circle"])
def test_blockwise_weights(saved, name):
    model, weights = format_models.blockwise()
    copy = qtool.load(saved(model, name))
    assert [t.name for t in copy.tensors()] == [t.name for t in model.tensors()]
    np.testing.assert_array_equal(copy.graphs[0].operators[0].inputs[1].real(), weights)
    x, bias = np.ones((1, 64), np.float32), model.graphs[0].operators[0].inputs[2].array()
    np.testing.assert_allclose(litert.run(saved(copy, "back.tflite"), [x])[0][0], -(x @ weights.T + bias), atol=0.05)


@pytest.mark.parametrize("name", ["model.tflite", "model.circle"])
def test_offset_layout_only_when_needed(saved, monkeypatch, name):
    small = saved(name="small.tflite")
    with monkeypatch.context() as patch:
        patch.setattr(writer, "MAX_FLATBUFFER_BYTES", 2000)
        large = saved(name=name)
    assert any(buffer.offset > 1 for buffer in bindings.unpack(large).buffers)
    assert not any(buffer.offset for buffer in bindings.unpack(small).buffers)
    assert saved(qtool.load(large), "back.tflite").read_bytes() == small.read_bytes()
    if name.endswith(".tflite"):
        assert outputs(large) == outputs(small)


def test_stale_metadata_is_dropped(saved):
    model = format_models.convolutional()
    model.metadata |= {"min_runtime_version": b"1.5.0", "ONE_op_table": b"\1"}
    model = qtool.load(saved(model))
    assert qtool.load(saved(model.copy(), "same.tflite")).metadata == model.metadata
    model.graphs[0].operators[0].version = 3
    assert qtool.load(saved(model, "edited.tflite")).metadata == {"author": b"nobody"}


def test_old_operator_codes(saved, tmp_path):
    model = bindings.unpack(saved(format_models.normalizing_circle(), "new.circle"), circle.Model.ModelT)
    for code in model.operatorCodes:
        code.builtinCode = 0
    old = qtool.load(bindings.pack(model, tmp_path / "misnamed.tflite", b"CIR0"))
    assert old.format == "circle"
    assert [op.kind for op in old.operators()] == ["CONV_2D", "INSTANCE_NORM", "RMS_NORM", "FULLY_CONNECTED"]


def test_an_operator_of_a_newer_schema_passes_through(saved):
    b = Builder()
    model = qtool.load(saved(b.model(b.op("BUILTIN_900", [b.input((1,))]))))
    assert bindings.unpack(saved(model, "copy.tflite")).operatorCodes[0].builtinCode == 900


def test_an_old_depthwise_bias_gets_its_own_axis(saved):
    model = format_models.convolutional()
    parameters = Quantization(np.ones(4, np.float32), np.zeros(4, np.int64), 3)
    model.graphs[0].tensors.append(Tensor("bias", (4,), "int32", quantization=parameters))
    assert qtool.load(saved(model)).graphs[0].tensors[-1].quantization.axis == 0
