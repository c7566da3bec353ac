import numpy as np
import pytest

import qtool
from qtool.evaluation.tasks.classify import paired_interval
from tests.support import litert
from tests.support.builder import Builder
from tests.support.other_tool import quantized_case


@pytest.mark.parametrize(("count", "lose", "gain"), [(200, 0.02, 0.02), (1000, 0.03, 0.01), (100, 0.1, 0.0)])
def test_the_interval_holds_the_true_drop_about_95_times_in_100(count, lose, gain):
    draws = np.random.default_rng(0).multinomial(count, [lose, gain, 1 - lose - gain], 4000)

    intervals = np.array([paired_interval(lost, gained, count) for lost, gained, _ in draws])

    covered = (intervals[:, 0] <= lose - gain) & (lose - gain <= intervals[:, 1])
    assert 0.92 < covered.mean() < 0.985


def test_no_differing_sample_is_not_certainty():
    low, high = paired_interval(0, 0, 50)

    assert low < -0.01 < 0.01 < high


def test_a_real_drop_is_significant_and_fails_the_gate(tmp_path):
    b = Builder()
    model, (x,) = b.model(b.dense(b.input((1, 16)), 10)), b.samples(200)
    case = quantized_case(tmp_path, model, [x], [x * 60])
    truth, guesses = (litert.run(path, [x])[0].argmax(-1).ravel() for path in case[:2])

    report = qtool.compare(*case, labels=truth, max_top1_drop=5, tensor_samples=0)

    assert report["accuracy"]["float_top1"] == 100
    assert report["accuracy"]["top1"] == report["outputs"][0]["top1_agreement"] == 100 * (truth == guesses).sum() / 200
    assert report["accuracy"]["significant"]
    assert not report["ok"]


def test_one_probability_is_a_choice_between_two_classes(tmp_path):
    b = Builder()
    case = quantized_case(tmp_path, b.model(b.op("LOGISTIC", [b.dense(b.input((1, 16)), 1)])), b.samples(50))
    truth = (litert.run(case.original, case.arrays)[0] > 0.5).ravel()

    assert 0 < truth.mean() < 1
    assert qtool.compare(*case, labels=truth, tensor_samples=0)["accuracy"]["float_top1"] == 100


@pytest.mark.parametrize("labels", [[0] * 7, [0] * 9, [-1] * 8, [0.5] * 8])
def test_labels_that_do_not_fit_the_samples_are_refused(labels):
    b = Builder()
    model = b.model(b.dense(b.input((1, 4)), 3))

    with pytest.raises(qtool.UsageError, match="8 class indices"):
        qtool.compare(model, model, b.samples(8), labels=labels)


def test_a_model_with_a_fixed_batch_takes_a_label_for_each_row(tmp_path):
    b = Builder()
    weights = b.weights(5, 16)
    model, (x,) = b.model(b.dense(b.input((4, 16)), 5, weights=weights, bias=np.zeros(5))), b.samples(22)
    np.save(tmp_path / "labels.npy", (x @ weights.T).argmax(1))

    report = qtool.compare(model, model, x, labels=tmp_path / "labels.npy")

    assert (report["samples"], report["accuracy"]["top1"]) == (5, 100)
