"""Each task's figures, on outputs whose right figure is known."""

import numpy as np
import pytest

from tests.support.vision_models import measured

RANDOM = np.random.default_rng(0)


def test_agreement_counts_each_step_of_a_sequence():
    wanted = np.eye(4, dtype=np.float32)[None]

    assert measured("classify", [[wanted]], [[wanted[:, [0, 1, 3, 2]]]]).result() == {"agreement": 50}


@pytest.mark.parametrize("form", ["probabilities", "logits", "two channels", "channels first", "classes"])
def test_iou_is_of_the_foreground_in_every_form_of_mask(form):
    def output(columns):
        mask = np.zeros((1, 8, 8, 1), np.float32)
        mask[:, :4, columns] = 1
        pair = np.concatenate([1 - mask, mask], -1)
        forms = {"probabilities": 0.1 + 0.8 * mask, "logits": 5.3 * mask - 5, "classes": mask[..., 0].astype(np.int32)}
        return [[(forms | {"two channels": pair, "channels first": pair.transpose(0, 3, 1, 2)})[form]]]

    task = measured("segment", output(slice(0, 3)), output(slice(1, 4)))

    assert task.result() == {"iou": 0.5, "pixels": 87.5}
    assert task.is_poor()


def test_iou_of_several_classes_is_their_mean():
    wanted, got = (np.eye(5, dtype=np.float32)[classes].reshape(1, 2, 2, 5) for classes in ([0, 0, 1, 2], [0, 1, 1, 2]))

    assert measured("segment", [[wanted]], [[got]]).result()["iou"] == pytest.approx((1 / 2 + 1 / 2 + 1) / 3, abs=1e-4)


@pytest.mark.parametrize("width", [2, 3, 5])
@pytest.mark.parametrize("is_flat", [False, True])
def test_landmarks_count_only_x_and_y_and_only_where_there_is_a_face(width, is_flat):
    points = RANDOM.normal([100, 100, 0, 5, 5][:width], 10, (1, 60, width)).astype(np.float32)
    shift = np.float32([3, 4, 50, 50, 50][:width])

    def sample(values, presence):
        return [values.reshape(1, -1) if is_flat else values, np.float32([[presence]])]

    reference = [sample(points, 0.3), sample(points, -8)]
    task = measured("landmarks", reference, [sample(points + shift, 0.3), sample(points + 20 * shift, -8)])

    assert task.result() == {"error": 5}
    assert "1 of 2 samples" in task.warnings()[0]


def test_a_heat_map_stands_for_its_peak():
    wanted, got = np.zeros((2, 1, 9, 9, 2), np.float32)
    wanted[0, 1, 1], got[0, 1, 1, 0], got[0, 4, 5, 1] = 1, 1, 1

    assert measured("landmarks", [[wanted]], [[got]]).result() == {"error": 2.5}


def test_a_rotation_keeps_the_neighbours_and_loses_the_cosine():
    vectors = RANDOM.normal(size=(30, 1, 1, 2)).astype(np.float32)
    turn = np.float32([[0.8, 0.6], [-0.6, 0.8]])

    turned = measured("embed", vectors, vectors @ turn)
    shuffled = measured("embed", vectors, vectors[::-1])

    assert turned.result() == pytest.approx({"cosine": 0.8, "neighbours": 100})
    assert shuffled.result()["neighbours"] < 40
    assert shuffled.result([*range(30), *range(30)]) == pytest.approx(shuffled.result())


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 255)])
def test_psnr_takes_its_peak_from_the_usual_range(low, high):
    picture = RANDOM.uniform(low, low + 0.9 * (high - low), (1, 8, 8, 3)).astype(np.float32)

    assert measured("image", [[picture]], [[picture + (high - low) / 100]]).result() == {"psnr": 40}


def test_a_small_column_is_not_hidden_by_a_large_one():
    task = measured("regress", [[np.float32([[1e6, 1, 0]])]], [[np.float32([[1e6, 0.9, 1e-9]])]])

    assert task.result() == {"sqnr": 20}


@pytest.mark.parametrize("name", ["classify", "segment", "landmarks", "embed", "image", "regress"])
def test_an_output_that_is_not_finite_is_poor_and_still_a_number(name):
    wanted = RANDOM.normal(size=(1, 4, 4, 3) if name == "segment" else (1, 12)).astype(np.float32)
    wanted[..., 0] = -9

    task = measured(name, [[wanted]], [[wanted * np.nan]])

    assert np.isfinite(list(task.result().values())).all()
    assert task.is_poor()
