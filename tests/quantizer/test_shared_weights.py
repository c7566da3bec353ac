"""A buffer of weights is stored once, and fitted for all its users, however many operators and signatures read it."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import qtool
from qtool.formats.files import size_of
from qtool.model import Model, Signature
from qtool.search import candidates
from tests.support import litert
from tests.support.builder import Builder
from tests.support.quantizing import kinds, trial

WIDTH, ROWS = 64, (1, 4, 8)
SOURCE = Builder(seed=3)
UNEVEN = np.geomspace(0.1, 3, WIDTH)
MATRICES = [SOURCE.constant(SOURCE.weights(WIDTH, WIDTH) * UNEVEN[:, None]) for _ in range(3)]
MIXING = SOURCE.weights(WIDTH, 12).T  # inputs of low rank, as real ones are, give GPTQ something to work with


def dense(b, x, weights):
    return b.dense(x, WIDTH, weights=weights.replace(), bias=np.zeros(WIDTH))


def matmul(b, x, weights):
    return b.op("BATCH_MATMUL", [x, weights.replace()], x.shape)


def normalized(b, x, weights):
    return b.op("MUL", [dense(b, x, weights), UNEVEN[::-1].copy()])


def signatures(layer, count):
    model = Model([])
    for rows in ROWS[:count]:
        b = Builder(name=f"rows{rows}")
        y = x = b.input((1, rows, WIDTH))
        for weights in MATRICES:
            y = b.op("RELU", [layer(b, y, weights)])
        model.graphs.append(b.finish(y))
        model.signatures.append(Signature(b.graph.name, b.graph, {"x": x}, {"y": y}))
    return model


def samples(rows, seed, count=48):
    random = np.random.default_rng(seed)
    return np.float32(random.normal(size=(count, rows, 12)) @ MIXING + 0.02 * random.normal(size=(count, rows, WIDTH)))


def quantized(folder, model, **options):
    """The buffers of weights in the file, and the worst signature's SQNR on fresh samples."""
    paths = folder / "float.tflite", folder / "out.tflite"
    qtool.save(model, paths[0])
    rows = {signature.key: signature.inputs["x"].shape[1] for signature in model.signatures}
    qtool.quantize(paths[0], {key: samples(n, n, 384 // n) for key, n in rows.items()}, output=paths[1], **options)
    figures = []
    for key, n in rows.items():
        runners = [Interpreter(str(path)).get_signature_runner(key) for path in paths]
        figures.append(litert.sqnr(*([[run(x=x[None])["y"] for x in samples(n, 0, 256 // n)]] for run in runners)))
    return stored_matrices(qtool.load(paths[1])), min(figures)


def stored_matrices(model):
    return {t.data for t in model.tensors() if t.is_constant and t.size == WIDTH**2 and "hadamard" not in t.name}


@pytest.mark.parametrize("effort", ["fast", "normal", "best"])
@pytest.mark.parametrize("mode", ["int8", "int16", "uint8", "dynamic", "weight-only", "float16"])
@pytest.mark.parametrize("layer", [dense, matmul, normalized])
def test_three_signatures_store_their_weights_once(tmp_path, layer, mode, effort):
    buffers, sqnr = quantized(tmp_path, signatures(layer, 3), mode=mode, effort=effort)
    assert len(buffers) == len(MATRICES)
    assert sqnr > 18


@pytest.mark.parametrize("block_size", [0, 32])
@pytest.mark.parametrize("layer", [dense, matmul])
def test_three_signatures_are_fitted_as_well_as_one(tmp_path, layer, block_size):
    options = {"mode": "dynamic", "weights": "int4", "block_size": block_size}
    (_, one), (buffers, three) = (quantized(tmp_path, signatures(layer, count), **options) for count in (1, 3))
    _, unfitted = quantized(tmp_path, signatures(layer, 3), effort="fast", **options)
    assert {buffer.nbytes for buffer in buffers} == {WIDTH**2 // 2}
    assert len(buffers) == len(MATRICES)
    assert three > max(one - 1.5, unfitted + 3)


NEEDS_DYNAMIC_INT4 = pytest.mark.xfail(
    litert.has_fault("FULLY_CONNECTED", "4c"), reason="wrong on this LiteRT without XNNPACK"
)


@pytest.mark.parametrize(
    "options", [{"mode": "int8"}, pytest.param({"mode": "dynamic", "weights": "int4"}, marks=NEEDS_DYNAMIC_INT4)]
)
def test_an_unrolled_cell_is_fitted_for_all_its_steps(tmp_path, monkeypatch, options):
    b = Builder()
    y = b.input((1, 4, WIDTH))
    for factor in (0.5, 1.5, 0.7):  # each would fold into the weights, if they were not shared
        y = b.op("MUL", [dense(b, y, MATRICES[0]), factor])
    model, fresh = b.model(y), [samples(4, 0)]
    options = options | {"calibration": samples(4, 1, 96), "effort": "normal"}
    fitted = trial(tmp_path, model, fresh, **options)
    assert len(stored_matrices(fitted.model)) == 1
    monkeypatch.setattr(candidates, "TECHNIQUES", [each for each in candidates.TECHNIQUES if each.name != "sweep"])
    assert fitted.sqnr > trial(tmp_path, model, fresh, **options).sqnr + (2 if "weights" in options else 0)


@NEEDS_DYNAMIC_INT4
def test_a_tied_table_is_fitted_and_stored_once(tmp_path):
    b = Builder()
    rows = b.op("GATHER", [MATRICES[0].replace(), b.input((1, 4), "int32")], (1, 4, WIDTH))
    model = b.model(dense(b, b.op("TANH", [dense(b, rows, MATRICES[1])]), MATRICES[0]))
    ids = [b.random.integers(0, WIDTH, (96, 4), np.int32)]
    fast, normal = (trial(tmp_path, model, ids, mode="dynamic", weights="int4", effort=e) for e in ("fast", "normal"))
    assert len(stored_matrices(normal.model)) == 2
    assert normal.sqnr > fast.sqnr + 1


def test_the_steps_of_an_unrolled_loop_get_no_unpacking_and_no_bias_of_their_own():
    b = Builder()
    state = x = b.input((1, 24))
    weights, bias = b.constant(3 * b.weights(24, 24)), b.constant(np.zeros(24))
    for _ in range(24):
        state = b.op("TANH", [b.op("ADD", [b.dense(state, 24, weights=weights, bias=bias), x])])
    model = b.model(state)

    fitted, plain = (qtool.quantize(model, data).model for data in (b.samples(), None))

    assert "CONV_2D" not in kinds(fitted)
    assert size_of(fitted) < 1.03 * size_of(plain)
