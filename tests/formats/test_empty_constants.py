import numpy as np
import tflite

import qtool
from tests.support import litert
from tests.support.builder import Builder


def test_the_shape_of_a_scalar_keeps_a_buffer_of_no_bytes(tmp_path):
    b = Builder()
    scalar = b.op("RESHAPE", [b.dense(b.input((1, 64)), 1), b.constant([], "int32")], ())
    qtool.save(b.model(scalar), tmp_path / "float.tflite")
    qtool.quantize(tmp_path / "float.tflite", output=tmp_path / "q.tflite")

    root = tflite.Model.GetRootAs((tmp_path / "q.tflite").read_bytes())
    graph = root.Subgraphs(0)
    (empty,) = (t for t in map(graph.Tensors, range(graph.TensorsLength())) if np.array_equal(t.ShapeAsNumpy(), [0]))
    buffer = root.Buffers(empty.Buffer())
    assert (buffer.DataIsNone(), buffer.DataLength()) == (False, 0)
    data = b.samples(8)
    assert litert.sqnr(*(litert.run(tmp_path / name, data) for name in ("float.tflite", "q.tflite"))) > 30
