"""Reads and edits model files through the generated bindings, which share no code with qtool's reader and writer."""

import flatbuffers
from ai_edge_litert import schema_py_generated as tflite


def unpack(path, model_class=tflite.ModelT):
    return model_class.InitFromPackedBuf(bytearray(path.read_bytes()))


def pack(model, path, identifier=b"TFL3"):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), identifier)
    path.write_bytes(builder.Output())
    return path
