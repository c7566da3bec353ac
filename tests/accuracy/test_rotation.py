"""The rotation that a transformer's normalized tokens get by default."""

import numpy as np
import pytest

import qtool
from qtool.errors import FileError
from tests.accuracy.blocks import layer_norm, softmax
from tests.support import litert

WIDTH = 256
GAINS = np.where(np.arange(WIDTH) % 64, 1, 30).astype(np.float32)


def feed_forward(b, x, units=4 * WIDTH, gains=GAINS):
    """A few channels stretch each token's scale, and the weights hardly use them."""
    uneven = b.op("MUL", [layer_norm(b, x), gains])
    return b.dense(b.dense(uneven, units, "RELU", weights=b.weights(units, WIDTH) / gains), WIDTH)


@pytest.fixture
def transformer(b, trial):
    return trial(feed_forward(b, b.input((1, 8, WIDTH))))


def rotations(path):
    return [op for op in qtool.load(path).operators() if any("hadamard" in each.name for each in op.operands)]


def test_it_gains_without_data(transformer):
    fast = transformer.quantize(calibration=None, effort="fast")
    assert not rotations(fast.path)
    default = transformer.quantize(calibration=None)
    assert len(rotations(default.path)) == 1
    assert default.sqnr > fast.sqnr + 3


@pytest.mark.parametrize("options", [{}, {"mode": "dynamic"}, {"mode": "dynamic", "effort": "best"}])
def test_data_keeps_the_gain(transformer, options):
    without = transformer.quantize(calibration=None)
    assert transformer.quantize(**options).sqnr > without.sqnr - 0.5


def test_no_input_is_turned_twice_at_best(transformer):
    turned = [op.operand(0).name for op in rotations(transformer.quantize(mode="dynamic", effort="best").path)]
    assert turned
    assert not any("/turned" in name for name in turned)


def test_it_does_no_harm_to_even_channels(b, trial):
    case = trial(feed_forward(b, b.input((1, 8, WIDTH)), gains=np.ones(WIDTH, np.float32)))
    fast, default = (case.quantize(calibration=None, effort=effort) for effort in ("fast", "normal"))
    assert rotations(default.path)
    assert default.sqnr > fast.sqnr - 0.3


@pytest.mark.parametrize(
    "options",
    [{"mode": "int8"}, {"prefer": "integer"}, {"mode": "dynamic", "strict": True}, {"mode": "weight-only"}],
    ids=str,
)
def test_other_forms_get_none(transformer, options):
    assert not rotations(transformer.quantize(**options).path)


def test_a_small_layer_is_not_worth_its_cost(b, trial):
    case = trial(feed_forward(b, b.input((1, 8, WIDTH)), units=16))
    assert not rotations(case.quantize(calibration=None).path)


def test_a_layer_that_a_rule_keeps_in_float_gets_none(transformer):
    first = next(op for op in qtool.load(transformer.model).operators() if op.kind == "FULLY_CONNECTED")
    assert not rotations(transformer.quantize(calibration=None, keep_float=[first.name]).path)


def test_a_saved_recipe_makes_the_same_file(transformer, cli, tmp_path):
    assert cli(*transformer.command("--mode", "dynamic", "--save-recipe", tmp_path / "recipe.json")).code == 0
    first = transformer.output.read_bytes()
    assert rotations(transformer.output)
    assert transformer.quantize(recipe=tmp_path / "recipe.json").path.read_bytes() == first


def test_an_open_length_stays_open(b, tmp_path):
    model = b.model(feed_forward(b, b.input((1, 8, WIDTH))))
    for tensor in model.tensors():
        if not tensor.is_constant:
            tensor.shape_signature = (1, -1, tensor.shape[-1])
    qtool.save(model, source := tmp_path / "float.tflite")
    longer = b.random.normal(size=(1, 13, WIDTH)).astype(np.float32)

    def sqnr(effort):
        qtool.quantize(source, output=(result := tmp_path / "out.tflite"), effort=effort)
        return litert.sqnr(litert.run_resized(source, longer), litert.run_resized(result, longer))

    assert sqnr("normal") > sqnr("fast") + 3


def test_compare_blames_the_layers_and_not_the_turned_tensors(transformer):
    result = transformer.quantize(calibration=None)
    report = qtool.compare(transformer.model, result.path, transformer.calibration)
    assert report["sqnr_db"] == pytest.approx(result.sqnr, abs=1)
    assert {each["operator"] for each in report["tensors"] if each["own_sqnr_db"] < 60} == {"FULLY_CONNECTED"}
    assert min(each["sqnr_db"] for each in report["tensors"]) > result.sqnr - 3


@pytest.mark.parametrize("shape", [(1, WIDTH), (1, 8, WIDTH)])
def test_a_batch_that_the_file_does_not_open_can_still_be_resized(b, trial, shape):
    case = trial(feed_forward(b, b.input(shape)))
    result, batch = case.quantize(calibration=None), b.random.normal(size=(3, *shape[1:])).astype(np.float32)
    (expected,), (actual,) = (litert.run_resized(path, batch) for path in (case.model, result.path))
    assert rotations(result.path)
    assert actual.shape == expected.shape
    assert litert.sqnr([expected], [actual]) > result.sqnr - 3


def test_a_length_that_only_the_input_declares_open_stays_open(b, trial):
    x = b.input((1, 8, WIDTH))
    y = feed_forward(b, x)
    x.shape_signature = (1, -1, WIDTH)
    result = trial(y).quantize(calibration=None)
    assert litert.run_resized(result.path, np.ones((1, 16, WIDTH), np.float32))[0].shape == (1, 16, WIDTH)


def test_pruned_weights_keep_their_zeros(b, trial):
    weights = b.weights(16 * WIDTH, WIDTH) * (np.arange(WIDTH) % 4 < 2)
    result = trial(b.dense(layer_norm(b, b.input((1, 8, WIDTH))), len(weights), weights=weights)).quantize(
        calibration=None
    )
    (stored,) = (tensor for tensor in qtool.load(result.path).tensors() if tensor.dtype == "int8")
    assert not stored.array()[weights == 0].any()


def test_the_turned_tensors_are_not_reported_as_uncalibrated(b, trial):
    x = b.input((1, 16, WIDTH))
    for _ in range(2):
        uneven = b.op("MUL", [layer_norm(b, x), GAINS])
        queries, keys, values = (b.dense(uneven, WIDTH, weights=b.weights(WIDTH, WIDTH) / GAINS) for _ in range(3))
        scores = b.op("MUL", [b.op("BATCH_MATMUL", [queries, keys], (1, 16, 16), adj_y=True), WIDTH**-0.5])
        x = b.op("ADD", [x, b.dense(b.op("BATCH_MATMUL", [softmax(b, scores), values], x.shape), WIDTH)])
        x = b.op("ADD", [x, feed_forward(b, x)])
    result = trial(x).quantize()
    assert rotations(result.path)
    assert "not-calibrated" not in [each["code"] for each in result.report["diagnostics"]]


def test_a_rotated_result_counts_as_quantized(transformer):
    with pytest.raises(FileError, match=r"already quantized\. Start from the float model\.$"):
        qtool.quantize(transformer.quantize(calibration=None).path)
