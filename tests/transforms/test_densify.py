import numpy as np
import pytest

import qtool
from qtool.model import ArrayBuffer
from qtool.model.dtypes import pack_int4
from qtool.transforms.canonicalize.densify import densify
from tests.support import format_models, litert


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("block", [(1, 1), (1, 4), (2, 2)])
def test_agrees_with_litert(tmp_path, block, dtype):
    model, weights = format_models.sparse(block, dtype)
    qtool.save(model, tmp_path / "sparse.tflite")
    model = qtool.load(tmp_path / "sparse.tflite")
    densify(model)
    qtool.save(model, tmp_path / "dense.tflite")

    assert "DENSIFY" not in {op.kind for op in model.operators()}
    np.testing.assert_array_equal(next(t for t in model.tensors() if t.name == "w").array(), weights)
    x = [np.eye(8, dtype=np.float32)]
    np.testing.assert_array_equal(*(litert.run(tmp_path / f"{n}.tflite", x, "builtin") for n in ("dense", "sparse")))


def test_four_bit_values():
    model, weights = format_models.sparse((1, 1), "int8")
    packed = model.graphs[0].operators[0].inputs[0]
    packed.dtype, packed.data = "int4", ArrayBuffer(pack_int4(-packed.data.read().view(np.int8)))
    densify(model)
    np.testing.assert_array_equal(packed.array(), -weights)


def test_the_summary_says_why_a_sparse_model_does_not_shrink(tmp_path):
    qtool.save(format_models.sparse()[0], tmp_path / "sparse.tflite")
    assert any("weights are sparse" in each for each in qtool.quantize(tmp_path / "sparse.tflite").report["warnings"])
