import numpy as np
import pytest

from qtool.runtime.batches import batch_size, batched
from qtool.runtime.litert import Program
from tests.support.builder import Builder


def test_stacked_images_get_the_results_that_they_get_alone():
    b = Builder()
    x = b.input((1, 6, 6, 4))
    y = b.op("MUL", [b.op("PRELU", [b.depthwise(x), b.weights(1, 1, 4)]), b.op("LOGISTIC", [b.conv(x, 4)])])
    model = b.model(b.op("PAD", [y, [[0, 0], [1, 0], [0, 1], [0, 2]]], (1, 7, 7, 6)))
    size = batch_size(model, 80, 8)
    (images,) = b.samples(size)

    (together,) = Program(batched(model, size)).session().run([images])

    session = Program(model).session()
    assert size == 10
    np.testing.assert_allclose(together, [session.run([image[None]])[0][0] for image in images], atol=1e-6)


@pytest.mark.parametrize(
    "mixing",
    [
        lambda b, x: b.op("MEAN", [x, [0]], x.shape, keep_dims=True),
        lambda b, x: b.op("RESHAPE", [x, [1, 4, 9, 4]], (1, 4, 9, 4)),
        lambda b, x: b.op("PAD", [x, [[1, 0], [0, 0], [0, 0], [0, 0]]], (2, 6, 6, 4)),
        lambda b, x: b.op("ADD", [x, b.input((4,))]),
        lambda b, x: b.conv(x, 1, weights=b.input((1, 3, 3, 4))),
    ],
)
def test_operators_that_could_mix_samples_get_one_at_a_time(mixing):
    b = Builder()
    assert batch_size(b.model(mixing(b, b.conv(b.input((1, 6, 6, 4)), 4))), 80, 8) == 1
