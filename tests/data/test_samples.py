"""How data meets the model: shapes, types, signatures, state, and the warnings."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qtool.data import DataOptions, open_data
from qtool.data.labels import read_labels
from qtool.errors import FileError, UsageError
from qtool.model import Model, Quantization, Signature
from tests.support.builder import Builder
from tests.support.paths import ROOT
from tests.support.samples import noise, opened, stacks, taking


@pytest.mark.parametrize(
    ("declared", "given", "count", "shape"),
    [
        ((), (12,), 12, ()),
        ((1,), (12,), 12, (1,)),
        ((1, 1), (12,), 12, (1, 1)),
        ((6,), (12, 1, 6), 12, (6,)),
        ((6,), (6,), 1, (6,)),
        ((-1,), (12, 7), 12, (7,)),
        ((-1, -1), (12, 7), 12, (1, 7)),
        ((-1, 6), (12, 3, 6), 12, (3, 6)),
        ((1, -1, -1, 1), (12, 5, 7), 12, (1, 5, 7, 1)),
        ((-1, -1, -1, 3), (12, 1, 7, 3), 12, (1, 1, 7, 3)),
        ((4, 6), (12, 6), 3, (4, 6)),
        ((4, 6), (4, 6), 1, (4, 6)),
        ((4, 6), (12, 4, 6), 12, (4, 6)),
    ],
)
def test_shapes(declared, given, count, shape):
    (found,) = stacks(taking(declared), noise(*given))
    np.testing.assert_array_equal(found, noise(*given).reshape(count, *shape), strict=True)


def test_samples_that_do_not_fill_a_batch_are_mentioned():
    assert "the last 2 of 42 samples do not fill a batch of 4" in opened(taking((4, 6)), noise(42, 6)).warnings[0]
    with pytest.raises(FileError, match="takes 4 at a time"):
        opened(taking((4, 6)), noise(3, 6))


def test_dynamic_samples_may_differ_until_the_shape_is_fixed():
    model, data = taking((1, -1, 2)), [noise(3, 2), noise(5, 2)]
    assert [sample[0].shape for sample in opened(model, data)] == [(1, 3, 2), (1, 5, 2)]
    with pytest.raises(FileError, match=r"item 1: has shape \[5, 2\], but input 'x0' takes \[1, 3, 2\]"):
        opened(model, data, input_shapes={"t0": (1, 3, 2)})


def test_integers_are_values_for_a_float_input_and_codes_for_their_own_quantized_one():
    pixels, model = np.array([[0, 128, 255]], np.uint8), taking((1, 3), dtype="uint8")
    assert opened(taking((1, 3)), pixels)[0][0].tolist() == [[0.0, 128.0, 255.0]]
    model.graphs[0].inputs[0].quantization = Quantization.per_tensor(0.5, 128)
    assert opened(model, pixels)[0][0].tolist() == [[-64.0, 0.0, 63.5]]
    assert opened(model, pixels.astype(float))[0][0].dtype == np.float32


@pytest.mark.parametrize(("dtype", "value"), [("int32", 1.5), ("int32", 2**40), ("uint8", -1), ("float32", 1e300)])
def test_values_that_the_type_cannot_hold_are_refused(dtype, value):
    samples = opened(taking((1, 2), dtype=dtype), np.array([[1, 2], [3, value]]))
    assert samples[0][0].dtype == dtype
    with pytest.raises(FileError, match=r"sample 1: holds .* does not fit input 'x0'"):
        samples[1]


def test_a_state_may_be_left_out_and_each_data_is_a_sequence(tmp_path):
    np.save(path := tmp_path / "steps.npy", noise(12, 4))
    sets = open_data(taking((1, 6), (1, 4)), [path, path], DataOptions(state=[("y0", "t0")], samples=10))
    assert [(len(samples), samples.feedback) for samples in sets] == [(10, ((0, 0),))] * 2
    assert sets[0][3][0].tolist() == [[0] * 6]
    np.testing.assert_array_equal(sets[0][3][1][0], noise(12, 4)[3])
    assert [s.sequence for s in open_data(taking((1, 4)), [path, path], DataOptions(sequence=True))] == [True, True]


def test_a_star_pairs_each_output_with_the_input_of_the_same_ending():
    b = Builder()
    x, first, second = b.input((1, 4)), b.input((1, 4)), b.input((1, 4))
    graph = b.finish(b.op("ADD", [x, second]), b.op("ADD", [x, first]))
    inputs, outputs = (
        {"x": x, "in[k]": first, "in[v]": second},
        dict(zip(("out[v]", "out[k]"), graph.outputs, strict=True)),
    )
    graph.outputs[0].name = "out[v:0]"  # a tensor's own name may fit the pattern too
    model, data = Model([graph], [Signature("step", graph, inputs, outputs)]), noise(5, 4)

    (samples,) = open_data(model, data, DataOptions(state=[("out[*]", "in[*]")]))

    assert sorted(samples.feedback) == [(0, 2), (1, 1)]
    for state, message in (
        (("out*", "x"), "on both sides"),
        (("z*", "in*"), "no output"),
        (("out*", "z*"), "no input"),
    ):
        with pytest.raises(UsageError, match=message):
            open_data(model, data, DataOptions(state=[state]))


def test_data_goes_to_the_signature_that_it_names_or_fits(tmp_path):
    model = taking((1, 4))
    for key, other in (("wide", taking((1, 6))), ("twin", taking((1, 4)))):
        other.signatures[0].key = key
        model.graphs += other.graphs
        model.signatures += other.signatures
    np.save(path := tmp_path / "d.npy", noise(12, 4))
    assert [s.graph_index for s in open_data(model, f"twin={path}")] == [2]
    assert [s.graph_index for s in open_data(model, {"wide": noise(12, 6), "serve": path})] == [0, 1]
    both = open_data(model, path)
    assert [s.graph_index for s in both] == [0, 2]
    assert "each of the signatures serve, twin" in both[0].warnings[0]
    with pytest.raises(UsageError, match=r"no signature 'typo'\. It has: serve, wide, twin"):
        open_data(model, f"typo={path}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": [("y9", "x0")]}, "no output 'y9'. It has: y0, out0, y1, out1"),
        ({"state": [("y0", "x1")]}, r"output has shape \[1, 4\] and the input \[1, 6\]"),
        ({"input_shapes": {"x0": (1, 5)}}, "Only the axes marked -1"),
        ({"input_shapes": {"z": (1, 5)}}, "no input 'z'"),
        ({"samples": 0}, "1 or more"),
        ({"std": 0}, "above 0"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(UsageError, match=message):
        opened(taking((1, 4), (1, 6)), [noise(12, 4), noise(12, 6)], **options)


@pytest.mark.parametrize(
    ("data", "options", "warning"),
    [
        (noise(3, 8), {}, "only 3 samples are used"),
        (
            noise(12, 8) * (np.arange(12) % 6 != 4)[:, None],
            {},
            "2 of 12 samples are constant, the first being <data>, s",
        ),
        (np.tile(noise(1, 8), (12, 1)), {}, "all the same"),
        (np.eye(8)[np.arange(12) % 8], {}, None),
    ],
)
def test_warnings(data, options, warning):
    samples = opened(taking((1, 8)), data, **options)
    list(samples)
    assert [warning in text for text in samples.warnings] == ([True] if warning else [])


def test_threads_read_in_any_order(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", data := noise(400, 512))
    samples, order = opened(taking((1, 512)), tmp_path / "d.npz"), np.random.default_rng(0).permutation(400)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal([row[0][0] for row in pool.map(samples.__getitem__, order)], data[order])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("source", ["'d.npz'", "'small.npz'", "(np.ones(1 << 16, 'f') for _ in range(400))"])
def test_memory_stays_flat(tmp_path, source):
    data = np.ones((400, 1 << 16), np.float32)
    (np.savez_compressed if "small" in source else np.savez)(tmp_path / source.strip("'")[:9], data)
    script = f"""
import re, sys
sys.path.insert(0, {str(ROOT)!r})
import numpy as np
from tests.support.samples import opened, taking
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
before = peak()
assert sum(sample[0][0, -1] for sample in opened(taking((1, 1 << 16)), {source})) == 400
print(peak() - before)
"""
    growth = int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert growth < data.nbytes / 3


@pytest.mark.parametrize("classes", [np.arange(200) // 20, np.arange(200) % 10], ids=["sorted", "taking turns"])
@pytest.mark.parametrize("form", ["array", "list", "table"])
def test_fewer_samples_come_from_all_classes_and_keep_their_labels(tmp_path, classes, form):
    np.savetxt(tmp_path / "d.csv", data := np.stack([classes, np.arange(200.0)], 1))
    model = taking((1, 2))
    samples = opened(model, {"array": data, "list": list(data), "table": tmp_path / "d.csv"}[form], samples=20)

    found = [sample[0][0, 0] for sample in samples]
    assert (len(found), set(found)) == (20, set(range(10)))
    assert read_labels(classes, [samples], model, 10).tolist() == found


def test_fewer_samples_of_a_sequence_are_its_first():
    np.testing.assert_array_equal(
        stacks(taking((1, 4)), noise(50, 4), samples=5, sequence=True)[0][:, 0], noise(50, 4)[:5]
    )
