"""Detectors' heads: unlike quantities, sorted rows and the peaks of a map."""

import numpy as np
import pytest

import qtool
from qtool.model import Operator, Signature, Tensor
from tests.support import litert
from tests.support.builder import Builder
from tests.support.quantizing import kinds, trial

ANCHORS, KEPT = 16, 5


def boxes_and_scores(b, classes=3):
    """Corners in pixels and probabilities, with a row for each anchor."""
    x = b.input((1, 4, 4, 6))
    corners = b.op("RESHAPE", [b.conv(x, 4, 1), [ANCHORS, 4]], (ANCHORS, 4))
    starts = b.random.uniform(0, 500, (ANCHORS, 1)) + np.array([0, 0, 120, 120])
    scores = b.op("RESHAPE", [b.conv(x, classes, 1), [ANCHORS, classes]], (ANCHORS, classes))
    return b.op("ADD", [b.op("MUL", [corners, 10.0]), starts]), b.op("LOGISTIC", [scores])


def joined(b):
    return b.op("CONCATENATION", boxes_and_scores(b), (ANCHORS, 7), axis=1)


def batched(b, rows):
    return b.op("RESHAPE", [rows, [1, *rows.shape]], (1, *rows.shape), name="rows")


def two_results(b, kind, inputs, first, second):
    b.graph.operators.append(Operator(kind, [b._operand(each) for each in inputs], [first, second]))
    return first, second


def plain(b):
    return batched(b, joined(b))


def transposed_twice(b):
    columns = b.op("TRANSPOSE", [joined(b), [1, 0]], (7, ANCHORS))
    return batched(b, b.op("TRANSPOSE", [columns, [1, 0]], (ANCHORS, 7)))


def levels(b):
    boxes, scores = boxes_and_scores(b)
    halves = [b.op("CONCATENATION", [b.op("MUL", [boxes, f]), scores], (ANCHORS, 7), axis=-1) for f in (1.0, 0.5)]
    return batched(b, b.op("CONCATENATION", halves, (2 * ANCHORS, 7), axis=0))


def scaled_afterwards(b):
    return batched(b, b.op("MUL", [joined(b), [1 / 640] * 4 + [1.0] * 3]))


def top_k(b):
    """As YOLO26, which joins boxes and scores only to cut them apart again."""
    table = joined(b)
    boxes = b.op("SLICE", [table, [0, 0], [ANCHORS, 4]], (ANCHORS, 4))
    scores = b.op("SLICE", [table, [0, 4], [ANCHORS, 3]], (ANCHORS, 3))
    flat = b.op("RESHAPE", [scores, [3 * ANCHORS]], (3 * ANCHORS,))
    best, at = two_results(b, "TOPK_V2", [flat, KEPT], Tensor("best", (KEPT,)), Tensor("at", (KEPT,), "int32"))
    picked = b.op("GATHER", [boxes, b.op("FLOOR_DIV", [at, 3], dtype="int32")], (KEPT, 4))
    classes = b.op("CAST", [b.op("FLOOR_MOD", [at, 3], dtype="int32")])
    columns = [b.op("RESHAPE", [each, [KEPT, 1]], (KEPT, 1)) for each in (best, classes)]
    return batched(b, b.op("CONCATENATION", [picked, *columns], (KEPT, 6), axis=1))


def suppressed(b):
    """It returns as many rows as are left."""
    boxes, scores = boxes_and_scores(b)
    best = b.op("REDUCE_MAX", [scores, [1]], (ANCHORS,))
    classes = b.op("CAST", [b.op("ARG_MAX", [scores, 1], (ANCHORS,), "int32", output_type="int32")])
    columns = [b.op("RESHAPE", [each, [ANCHORS, 1]], (ANCHORS, 1)) for each in (best, classes)]
    apart = b.op("ADD", [boxes, b.op("MUL", [columns[1], 4096.0])])
    kept, count = Tensor("kept", (KEPT,), "int32", shape_signature=(-1,)), Tensor("count", (), "int32")
    two_results(b, "NON_MAX_SUPPRESSION_V4", [apart, best, KEPT, 0.45, 0.25], kept, count)
    rows = b.op("GATHER", [b.op("CONCATENATION", [boxes, *columns], (ANCHORS, 6), axis=1), kept], (1, 6), name="rows")
    rows.shape_signature = (-1, 6)
    return rows


def made(head):
    b = Builder()
    model = b.model(rows := head(b))
    model.signatures = [Signature("serving_default", b.graph, {"image": b.graph.inputs[0]}, {"found": rows})]
    return model, b.samples(32)


def score_error(folder, arrays):
    before, after = (litert.run(folder / f"{name}.tflite", arrays) for name in ("float", "quantized"))
    return np.abs(before[0][..., 4] - np.concatenate(after, -1)[..., 4]).max()


@pytest.mark.parametrize("head", [plain, transposed_twice, levels, scaled_afterwards, top_k])
def test_scores_keep_a_scale_of_their_own_without_any_search(tmp_path, head):
    model, arrays = made(head)
    result = trial(tmp_path, model, arrays, prefer="integer")
    assert score_error(tmp_path, arrays) < 0.03
    assert {op["type"] for op in result.report["wide_operators"]} <= {"CONCATENATION", "RESHAPE", "MUL", "CAST"}


@pytest.mark.parametrize("head", [plain, scaled_afterwards])
def test_an_npu_returns_a_joined_output_in_float_and_says_so(tmp_path, head):
    model, arrays = made(head)
    result = trial(tmp_path, model, arrays, target="npu")
    assert result.model.graphs[0].outputs[0].dtype == "float32"
    assert score_error(tmp_path, arrays) < 0.03
    assert any("rows is float32" in warning for warning in result.report["warnings"])
    assert qtool.check(tmp_path / "quantized.tflite", target="npu")["ok"]


def test_a_given_output_type_holds(tmp_path):
    result = trial(tmp_path, *made(plain), target="npu", output_type="int8", allow_broken=True)
    assert result.model.graphs[0].outputs[0].dtype == "int8"


@pytest.mark.parametrize("head", [plain, transposed_twice, levels])
def test_split_outputs_are_all_int8_and_are_read_as_the_whole(tmp_path, cli, head):
    model, arrays = made(head)
    qtool.save(model, original := tmp_path / "float.tflite")
    np.save(data := tmp_path / "data.npy", arrays[0])
    output = tmp_path / "quantized.tflite"
    flags = "--target", "npu", "--split-outputs", "--json"
    report = cli("quantize", original, "--calibration", data, "-o", output, *flags).report
    result = qtool.load(output)
    assert [(port.name, port.shape[-1]) for port in result.graphs[0].outputs] == [("rows_part0", 4), ("rows_part1", 3)]
    assert list(result.signatures[0].outputs) == ["found_part0", "found_part1"]
    assert all(tensor.dtype != "float32" for tensor in result.tensors())
    assert score_error(tmp_path, arrays) < 0.03
    compared = qtool.compare(original, output, arrays[0], tensor_samples=2)
    assert min(report["sqnr_db"], compared["sqnr_db"]) > 30
    assert compared["blame"]


def test_a_split_needs_neither_data_nor_unlike_ranges():
    assert len(qtool.quantize(made(plain)[0], split_outputs=True).model.graphs[0].outputs) == 2


def test_like_quantities_stay_joined():
    b = Builder()
    x = b.input((1, 6))
    model = b.model(b.op("CONCATENATION", [b.dense(x, 4), b.dense(x, 4)], (1, 8), axis=1))
    result = qtool.quantize(model, b.samples(), target="npu", split_outputs=True, effort="fast")
    assert [port.dtype for port in result.model.graphs[0].outputs] == ["int8"]
    assert any("--split-outputs found no output" in warning for warning in result.report["warnings"])


@pytest.mark.parametrize("head", [top_k, suppressed])
def test_sorted_rows_are_compared_as_sets(tmp_path, head):
    model, arrays = made(head)
    result = qtool.quantize(model, arrays, prefer="integer", task="detect", effort="fast")
    compared = qtool.compare(model, result.model, arrays[0], task="detect", tensor_samples=4)
    assert compared["sqnr_db"] > 20
    assert compared["task"]["figures"]["ap50"] > 90
    assert all(suspect["effect_db"] > 20 for suspect in compared["blame"])


def test_scores_that_a_gather_hides_are_seen_to_be_lost():
    model, arrays = made(suppressed)
    result = qtool.quantize(model, arrays, output_type="int8", effort="fast", allow_broken=True)
    assert result.report["sqnr_db"] < 5


@pytest.mark.parametrize("test", ["EQUAL", "GREATER_EQUAL"])
def test_neighbours_of_a_peak_do_not_tie(tmp_path, test):
    b = Builder()
    heat = b.op("LOGISTIC", [b.conv(b.conv(b.input((1, 12, 12, 2)), 4, activation="RELU"), 1, bias=[-5.0])])
    window = {"filter_width": 3, "filter_height": 3, "stride_w": 1, "stride_h": 1, "padding": "SAME"}
    model = b.model(b.op(test, [heat, b.op("MAX_POOL_2D", [heat], **window)], dtype="bool"))
    qtool.save(model, tmp_path / "float.tflite")
    arrays = b.samples(16)
    result = qtool.quantize(model, arrays, prefer="integer", effort="fast", output=tmp_path / "quantized.tflite")
    before, after = (litert.run(tmp_path / f"{name}.tflite", arrays)[0].sum() for name in ("float", "quantized"))
    assert after == pytest.approx(before, rel=0.03)
    assert kinds(result.model).count("QUANTIZE") == 1
    assert result.report["operators"]["int8"] == 1
