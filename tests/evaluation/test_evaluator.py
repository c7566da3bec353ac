import pytest

import qtool
from qtool.data import DataOptions, open_data
from qtool.evaluation.evaluator import Criteria, Evaluator
from qtool.evaluation.tasks.task import TaskOptions
from qtool.runtime.subsets import everything
from qtool.targets import target_for
from tests.support.builder import Builder


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_an_earlier_score_stands_only_if_the_file_computes_the_same(tmp_path, weights):
    b = Builder()
    model, data = b.model(b.dense(b.input((1, 32)), 8)), b.samples(20)
    subsets = everything(open_data(model, data, DataOptions()))
    evaluator = Evaluator(model, subsets, Criteria(target_for(None, "tflite"), TaskOptions(), 1))
    earlier = evaluator.score(qtool.quantize(model, data).model)
    written = qtool.quantize(model, data, weights=weights, output=tmp_path / "out.tflite").model

    score = evaluator.score(written, tmp_path / "out.tflite", earlier)

    assert score.sqnr == evaluator.score(written).sqnr
    assert (score.sqnr == earlier.sqnr) == (score.outputs is earlier.outputs) == (weights == "int8")
