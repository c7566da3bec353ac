"""The rotation that a transformer's normalized tokens get by default."""

import numpy as np
import pytest

import qtool
from tests.accuracy.blocks import layer_norm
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
