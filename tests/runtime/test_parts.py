import numpy as np
import pytest

from qtool.evaluation.parts import output_parts
from qtool.runtime.litert import Program
from tests.support.builder import Builder


@pytest.mark.parametrize(
    "finish",
    [
        lambda b, y: y,
        lambda b, y: b.op("RESHAPE", [y, [1, -1]], (1, 42)),
        lambda b, y: b.op("TRANSPOSE", [y, [2, 0, 1]], (7, 1, 6)),
        lambda b, y: b.op("RESHAPE", [b.op("TRANSPOSE", [y, [0, 2, 1]], (1, 7, 6)), [42]], (42,)),
    ],
)
def test_each_part_is_what_its_source_put_in(finish):
    b = Builder()
    first, second, third = b.input((1, 2, 3)), b.input((1, 4, 3)), b.input((1, 6, 4))
    rows = b.op("CONCATENATION", [first, second], (1, 6, 3), name="rows", axis=1)
    model = b.model(finish(b, b.op("CONCATENATION", [rows, third], (1, 6, 7), axis=-1)))
    sample = b.samples(1)
    with Program(model) as program:
        outputs = program.session().run(sample)
    parts = {part.name: part.of(outputs) for part in output_parts(model.graphs[0])[1:]}
    assert list(parts) == ["rows", "x0", "x1", "x2"]
    for index, values in enumerate(sample):
        np.testing.assert_array_equal(parts[f"x{index}"], values)


@pytest.mark.parametrize(
    ("finish", "rows"),
    [
        (lambda b, y: b.op("SLICE", [y, [0, 1, 0], [1, 2, -1]], (1, 2, 7)), [1, 2]),
        (lambda b, y: b.op("GATHER", [y, [3, 0]], (1, 2, 7), axis=1), [0, 3]),
        (lambda b, y: b.op("PAD", [y, [[0, 0], [1, 2], [3, 0]]], (1, 7, 10)), [0, 1, 2, 3]),
        (
            lambda b, y: b.op(
                "STRIDED_SLICE", [y, [0, 1, 0], [1, 0, 7], [1, 2, 1]], (2, 7), end_mask=2, shrink_axis_mask=1
            ),
            [1, 3],
        ),
    ],
)
def test_parts_are_found_behind_a_cut_or_a_padding(finish, rows):
    b = Builder()
    model = b.model(finish(b, b.op("CONCATENATION", [b.input((1, 4, 3)), b.input((1, 4, 4))], (1, 4, 7), axis=-1)))
    sample = b.samples(1)
    with Program(model) as program:
        outputs = program.session().run(sample)
    kept = np.isin(np.arange(4), rows)[:, None]
    for part, values in zip(output_parts(model.graphs[0])[1:], sample, strict=True):
        np.testing.assert_array_equal(part.of(outputs), values * kept)
