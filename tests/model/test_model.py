import numpy as np
import pytest

import qtool
from qtool.model import LazyBuffer, Quantization, Tensor, constant
from qtool.model.dtypes import code_range, decode, pack_int4
from qtool.model.origins import METADATA_KEY, stored_origins
from qtool.transforms.canonicalize.fold_constants import real_slabs
from tests.support.flow_models import nested_loops, perceptron, two_signatures
from tests.support.quantizing import noise_for


def test_int4_packs_the_first_code_into_the_low_bits():
    assert pack_int4(np.int8([1, -2, -8])).tolist() == [0xE1, 0x08]
    assert decode(np.uint8([0xE1, 0x08]), "int4", 3).tolist() == [1, -2, -8]
    assert decode(np.uint8([0xE1]), "uint4", 2).tolist() == [1, 14]
    assert [code_range(dtype) for dtype in ("int4", "uint8")] == [(-8, 7), (0, 255)]


def test_a_lazy_buffer_cuts_any_arrays_into_even_pieces():
    lazy = LazyBuffer(11, lambda: iter([np.uint8([1, 2, 3]), np.uint16([4, 5, 6, 7])]))
    assert [piece.tolist() for piece in lazy.pieces(4)] == [[1, 2, 3, 4], [0, 5, 0, 6], [0, 7, 0]]
    assert lazy.read().size == 11


@pytest.mark.parametrize(("scales", "axis", "block"), [((3001,), 0, 0), ((1024,), 1, 0), ((3001, 32), 0, 32)])
def test_slabs_add_up_to_the_whole(scales, axis, block):
    random = np.random.default_rng(0)
    tensor = constant("w", random.integers(-127, 128, (3001, 1024), np.int8), "int8")
    tensor.quantization = Quantization(random.random(scales, np.float32), np.zeros(scales, np.int64), axis, block)
    slabs = [slab for _, slab in real_slabs(tensor)]
    assert len(slabs) > 1
    assert np.array_equal(np.concatenate(slabs), tensor.real())


@pytest.mark.parametrize("build", [nested_loops, two_signatures])
def test_a_copy_shares_nothing_but_buffers(build):
    model = build()
    twin = model.copy()
    assert not {*model.tensors(), *model.operators()} & {*twin.tensors(), *twin.operators()}
    assert [tensor.data for tensor in model.tensors()] == [tensor.data for tensor in twin.tensors()]
    assert {graph for entry in twin.entry_graphs() for graph in entry.with_callees()} == set(twin.graphs)
    assert all(list(each.outputs.values()) == each.graph.outputs for each in twin.signatures)


def test_origins_lead_back_to_the_float_model_until_another_tool_edits_it():
    model = perceptron()
    result = qtool.quantize(model, noise_for(model), effort="fast").model
    origins = stored_origins(result)
    names = {tensor.name: model.graphs[at.graph].tensors[at.tensor].name for tensor, at in origins.items()}
    assert names == {name: name.partition("/")[0] for name in names}
    assert {"x/int8", "hidden", "y"} <= names.keys()
    result.graphs[0].tensors.append(Tensor("added", ()))
    assert stored_origins(result) is None
    result.metadata[METADATA_KEY] = b"damaged"
    assert stored_origins(result) is None
