import struct

import pytest
from flatbuffers import flexbuffers

import qtool
from qtool.formats.custom_options import custom_options
from qtool.model import Operator
from tests.support.builder import Builder

OPTIONS = {"count": 3, "scale": 0.5, "fast": True, "name": "é", "raw": b"\0\1", "more": {"axes": [1, -2], "none": None}}
CONTENT = bytes(flexbuffers.Dumps(OPTIONS))


def custom(content):
    return Operator("CUSTOM", [], [], custom_options=content)


def test_custom_options_and_composite_attributes():
    assert custom_options(custom(CONTENT)) == OPTIONS
    assert custom_options(Operator("STABLEHLO_COMPOSITE", [], [], {"composite_attributes": CONTENT})) == OPTIONS


def test_typed_vectors():
    builder = flexbuffers.Builder()
    with builder.Map():
        builder.TypedVectorFromElements("any", [1.5, 2.5])
        builder.FixedTypedVectorFromElements("fixed", [1, 2, 3])
    assert custom_options(custom(bytes(builder.Finish()))) == {"any": [1.5, 2.5], "fixed": [1, 2, 3]}


@pytest.mark.parametrize("content", [b"", b"secret", struct.pack("<3i", 1, 2, 2), bytes(flexbuffers.Dumps(["a", 1]))])
def test_what_is_no_map_has_no_options(content):
    assert custom_options(custom(content)) == {}


def test_no_damaged_byte_raises():
    for position in range(len(CONTENT)):
        for byte in (*range(0, 256, 5), 1, 36, 40):
            damaged = CONTENT[:position] + bytes([byte]) + CONTENT[position + 1 :]
            assert isinstance(custom_options(custom(damaged)), dict)


@pytest.mark.parametrize(("levels", "expected"), [(2, {"k": [[[], []], [[], []]]}), (40, {})])
def test_vectors_that_share_their_items_cannot_fill_the_memory(levels, expected):
    vector, mapping = flexbuffers.Type.VECTOR << 2, flexbuffers.Type.MAP << 2
    content, start = bytearray(b"k\0\0"), 3  # the key, and an empty vector
    for _ in range(levels):
        here = len(content) + 1
        content += bytes([2, here - start, here + 1 - start, vector, vector])
        start = here
    keys = len(content) + 1
    content += bytes([1, keys, 1, 1, 1, keys + 4 - start, vector, 2, mapping, 1])
    assert custom_options(custom(bytes(content))) == expected


@pytest.mark.parametrize("content", [b"", CONTENT[:-4]])
def test_detection_post_processing_needs_its_options(saved, content):
    b = Builder()
    model = b.model(b.op("CUSTOM", [b.input((1, 4))]))
    (op,) = model.operators()
    op.custom_code, op.custom_options = "TFLite_Detection_PostProcess", CONTENT
    assert custom_options(*qtool.load(saved(model)).operators()) == OPTIONS
    op.custom_options = content
    with pytest.raises(qtool.FileError, match="no readable options"):
        qtool.load(saved(model, "damaged.tflite"))
