import io
import os
import pickle
import re
import zipfile
from itertools import pairwise
from random import Random

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tflite

import qtool
from qtool import formats
from qtool.formats import limits
from qtool.model import Operator
from tests.fuzz import mutations
from tests.support import bindings, format_models
from tests.support.builder import Builder
from tests.support.operator_cases import build


def assert_refused(path, words):
    with pytest.raises(qtool.FileError, match=re.escape(words)) as caught:
        qtool.load(path)
    assert str(caught.value).startswith(str(path))


def archive(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as members:
        members.writestr(name, "{}")
    return file.getvalue()


FOREIGN = {
    "an empty file": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "a web page": b"\n\n<!DOCTYPE html><html>",
    "an ONNX model": b"\x08\x08\x12\x07pytorch\x1a\x032.1:\xff\x01",
    "a Keras model": archive("metadata.json"),
    "HDF5": b"\x89HDF\r\n\x1a\n\0\0",
    "a PyTorch file": archive("model/data.pkl"),
    "a NumPy archive": archive("arr_0.npy"),
    "a ZIP archive": archive("detector.tflite"),
    "pickle": pickle.dumps([1]),
    "zeros": bytes(5000),
    "a text file": b"404: Not Found",
    "neither TFL3 nor CIR0": bytes(range(1, 200)),
    "cut off": b"\x1c\0\0\0TFL3",
}


@pytest.mark.parametrize("words", FOREIGN)
def test_foreign_files_are_named(tmp_path, words):
    (tmp_path / "model.tflite").write_bytes(FOREIGN[words])
    assert_refused(tmp_path / "model.tflite", words)


def test_what_is_no_file(tmp_path):
    assert_refused(tmp_path / "missing.tflite", "cannot be read")
    assert_refused(tmp_path, "a folder")
    assert_refused(os.devnull, "a device")
    (tmp_path / "saved_model.pb").touch()
    assert_refused(tmp_path, "SavedModel")


def test_a_cut_anywhere_is_noticed(saved, tmp_path):
    content = saved().read_bytes()
    labels = content.index(b"PK\3\4")
    for size in [*range(8, labels, 13), *range(labels + 4, len(content), 7)]:
        (path := tmp_path / f"{size}.tflite").write_bytes(content[:size])
        assert_refused(path, "cut off")


def parameters(**fields):
    return tflite.QuantizationParametersT(**fields)


# In the convolutional model, tensors 0 to 3 are the first operator's input, weights, bias and output.
DAMAGE = [
    ("model", {"version": 0}, "version as 0"),
    ("model", {"subgraphs": [], "signatureDefs": []}, "no graph"),
    ("graph", {"inputs": [99]}, "refers to tensor 99"),
    ("graph", {"inputs": []}, "never computed"),
    ("signature input", {"tensorIndex": 3}, "signature 'classify'"),
    ("graph", {"inputs": [0, 1]}, "two places"),
    ("operator", {"opcodeIndex": 50}, "operator code 50"),
    ("operator", {"inputs": [0]}, "has 1 inputs, not 2 to 3"),
    ("operator", {"outputs": []}, "has 0 outputs"),
    ("operator", {"inputs": [0, -1, 2]}, "lacks its input 1"),
    ("operator", {"inputs": [0, -2, 2]}, "refers to tensor -2"),
    ("operator", {"inputs": [0, 2, 2]}, "needs 4 axes"),
    ("operator", {"inputs": [0, 1, 1]}, "a bias of shape"),
    ("operator", {"builtinOptionsType": 0}, "stride_h of 0"),
    ("input", {"shape": [1, 6, 6, 4]}, "cannot apply weights"),
    ("input", {"shape": [1, -6, 6, 3]}, "has the shape"),
    ("input", {"shape": [1] * 17}, "17 axes"),
    ("input", {"shape": [1, 1 << 20, 1 << 20, 3]}, "elements"),
    ("input", {"shapeSignature": [-1]}, "shape signature"),
    ("weights", {"buffer": 99}, "buffer 99"),
    ("weights", {"shape": [8, 3, 3, 4]}, "1,152 bytes, but has 864"),
    ("weights", {"type": 77}, "unknown tensor type"),
    ("weights", {"type": 5, "shape": [8]}, "the 8 strings"),
    ("weights", {"isVariable": True}, "a variable and a constant"),
    ("weights", {"externalBuffer": 1}, "external buffer"),
    ("input", {"type": 9, "quantization": parameters(scale=[1, 1, 1], zeroPoint=[0])}, "3 scales but 1 zero points"),
    ("input", {"type": 9, "quantization": parameters(scale=[1, 1], zeroPoint=[0, 0])}, "2 scales along axis 0"),
    ("input", {"type": 9, "quantization": parameters(scale=[np.nan], zeroPoint=[0])}, "not finite"),
    ("weights", {"quantization": parameters(detailsType=2, details=tflite.BlockwiseQuantizationT(2, -1, 3))}, "block"),
    ("weights", {"quantization": parameters(detailsType=3, details=tflite.MultiAxisQuantizationT())}, "multi-axis"),
    ("weights", {"sparsity": tflite.SparsityParametersT([0, 1, 2, 3])}, "sparse layout"),
    ("buffer", {"offset": 1 << 40, "size": 864}, "cut off or damaged"),
]


@pytest.mark.parametrize(("part", "changes", "words"), DAMAGE, ids=[row[2] for row in DAMAGE])
def test_contradictions_are_named(saved, tmp_path, part, changes, words):
    model = bindings.unpack(saved())
    graph = model.subgraphs[0]
    parts = {"model": model, "graph": graph, "operator": graph.operators[0], "buffer": model.buffers[1]}
    parts |= {"input": graph.tensors[0], "weights": graph.tensors[1]}
    vars((parts | {"signature input": model.signatureDefs[0].inputs[0]})[part]).update(changes)
    assert_refused(bindings.pack(model, tmp_path / "bad.tflite"), words)


def sparse_axes(b):
    row = {"format": 1, "array_segments_type": 1, "array_indices_type": 1}
    row |= {"array_segments": np.array([0, 1], np.int32), "array_indices": np.array([0], np.int32)}
    sparsity = {"traversal_order": (0,), "block_map": (), "dim_metadata": [row]}
    return b.op("MEAN", [b.x(), b.constant([1], "int32").replace(shape=(2,), sparsity=sparsity)], (6, 4))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (lambda b: b.op("FULLY_CONNECTED", [b.constant(np.ones((4, 8)))] * 2, (4, 4)), "its weights as its data"),
        (lambda b: b.op("MEAN", [b.x(), [1.0]], (1, 6, 4)), "dense integers as its input 1"),
        (sparse_axes, "dense integers as its input 1"),
        (lambda b: b.op("ARG_MAX", [b.x(), [1, 2]], (1, 4), "int32"), "cannot take inputs of shapes"),
        (lambda b: b.op("EMBEDDING_LOOKUP", [b.x((5,), dtype="int32"), 1.0], (5,)), "cannot take inputs of shapes"),
        (lambda b: b.op("EMBEDDING_LOOKUP", [[0], np.ones((2, 4))], (1, 4), "int32"), "turns float32 into int32"),
        (lambda b: b.op("BATCH_MATMUL", [b.x(), np.ones(4)], (1, 6, 6)), "cannot take inputs of shapes"),
    ],
)
def test_operands_that_cannot_play_their_role(saved, case, words):
    assert_refused(saved(build(case)[0]), words)


def test_use_before_definition(saved):
    model = format_models.convolutional()
    model.graphs[0].operators.reverse()
    assert_refused(saved(model), "before it is computed")


def test_a_call_must_fit_its_subgraph(saved):
    model = format_models.branching()
    model.graphs[1].outputs *= 2
    assert_refused(saved(model), "subgraph 'then'")


def chain_of_calls(length):
    graphs = [Builder().finish() for _ in range(length)]
    for caller, callee in pairwise(graphs):
        caller.operators.append(Operator("CALL_ONCE", [], [], subgraphs={"init_subgraph_index": callee}))
    return qtool.Model(graphs)


def test_recursion_and_nesting(saved):
    assert qtool.load(saved(chain_of_calls(limits.MAX_NESTING + 1))).graphs
    assert_refused(saved(chain_of_calls(2000), "deep.tflite"), "nested subgraphs")
    model = chain_of_calls(3)
    model.graphs[2].operators = model.graphs[0].operators
    assert_refused(saved(model, "cycle.tflite"), "calls itself")


def test_a_small_file_cannot_stand_for_a_huge_model(tmp_path):
    def repeated(table):
        builder.StartVector(4, 5000, 4)
        for _ in range(5000):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()

    builder = flatbuffers.Builder()
    name = builder.CreateString("x" * 200_000)
    tflite.TensorStart(builder)
    tflite.TensorAddName(builder, name)
    tensors = repeated(tflite.TensorEnd(builder))
    tflite.SubGraphStart(builder)
    tflite.SubGraphAddTensors(builder, tensors)
    graphs = repeated(tflite.SubGraphEnd(builder))
    tflite.ModelStart(builder)
    tflite.ModelAddVersion(builder, 3)
    tflite.ModelAddSubgraphs(builder, graphs)
    builder.Finish(tflite.ModelEnd(builder), b"TFL3")
    (tmp_path / "bomb.tflite").write_bytes(builder.Output())
    assert_refused(tmp_path / "bomb.tflite", "the limit is")


def test_an_archive_that_expands_too_far(saved):
    content = bytearray((path := saved()).read_bytes())
    size_field = content.rindex(b"PK\1\2") + 24
    content[size_field : size_field + 4] = (limits.MAX_ATTACHMENT_BYTES + 1).to_bytes(4, "little")
    path.write_bytes(content)
    assert_refused(path, "bytes of appended files")


def test_fields_of_a_newer_schema_are_not_silently_lost(saved, tmp_path, monkeypatch):
    def start_with_a_new_field(builder):
        builder.StartObject(12)
        builder.PrependInt32Slot(11, 5, 0)

    monkeypatch.setattr(tflite, "TensorStart", start_with_a_new_field)
    model = qtool.load(bindings.pack(bindings.unpack(saved()), tmp_path / "newer.tflite"))
    with pytest.raises(qtool.FileError, match="does not know: a field of Tensor"):
        qtool.save(model, tmp_path / "copy.tflite")


def test_a_mutated_model_is_refused_or_can_be_rewritten(saved, tmp_path):
    random, refusals = Random(0), 0
    for model in format_models.convolutional(), format_models.branching(), format_models.sparse((2, 2))[0]:
        content = (original := saved(model)).read_bytes()
        places = mutations.structure_places(original)
        for number in range(200):
            (path := tmp_path / f"{number}.tflite").write_bytes(mutations.damage_bytes(content, random, places))
            try:
                formats.write(qtool.load(path), copy := io.BytesIO(), "tflite")
            except qtool.FileError:
                refusals += 1
            else:
                path.write_bytes(copy.getvalue())
                assert qtool.load(path).graphs
    assert 200 < refusals < 580


@pytest.mark.parametrize(("kind", "sizes"), [("PAD", [[0, 10**7], [0, 0]]), ("TILE", [10**7, 1])])
def test_sizes_far_beyond_a_fixed_output_are_refused_before_memory_is_taken(tmp_path, kind, sizes):
    b = Builder()
    model = b.model(y := b.op(kind, [b.input((1, 8)), sizes], (2, 8)))
    qtool.save(model, path := tmp_path / "model.tflite")
    assert_refused(path, "asks for a size of 10,000,000")

    y.shape_signature = (-1, 8)
    qtool.save(model, path)
    assert [op.kind for op in qtool.load(path).operators()] == [kind]
