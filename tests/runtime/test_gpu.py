"""Runs results on LiteRT's GPU accelerator. `make test-runtimes` provides a software driver."""

import numpy as np
import pytest

import qtool
from qtool.errors import RunError
from qtool.runtime import gpu
from qtool.runtime.litert import Program
from qtool.runtime.steps import run_all
from qtool.targets import TARGETS, gpu_hazards
from tests.language.decoders import Layout, write_bundle
from tests.support import keras_models, litert
from tests.support.devices import outputs
from tests.support.gpu_cases import (
    DECLINED,
    HAZARDS,
    MENDED_IN_2_5,
    MISCOMPUTED,
    OVERFLOWS,
    convolution,
    share_of_sum,
    side_by_side,
)
from tests.support.layer_cases import mirrored
from tests.support.operator_cases import CASES, IMAGE, build
from tests.support.slow_cases import VECTORS, large_filter, padded_convolution, padded_pool, shuffled_halves

pytestmark = pytest.mark.runtimes


@pytest.fixture(autouse=True)
def _needs_a_driver():
    if not gpu.has_driver():
        pytest.skip("LiteRT finds no GPU; `make test-runtimes` installs a software driver")


def figures(reference, model, arrays):
    """Each output's SQNR, with the whole model on the GPU."""
    arrays = [array[:2] for array in arrays]
    samples = ([np.asarray(values) for values in sample] for sample in zip(*arrays, strict=True))
    results = zip(*run_all(gpu.WHOLE_GPU.open(Program(model)), samples, sequence=False), strict=True)
    pairs = zip(reference.graphs[0].outputs, outputs(reference, arrays, "builtin"), results, strict=True)
    with np.errstate(all="ignore"):
        return {tensor.name: litert.sqnr([expected], [np.stack(actual)]) for tensor, expected, actual in pairs}


def below(least, *arguments):
    return {name: figure for name, figure in figures(*arguments).items() if not figure >= least}


def quantized(model, arrays=None, **options):
    """For the GPU, but without qtool's own proof, which would compile it a second time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "has_driver", lambda: False)
        return qtool.quantize(model, arrays, target="gpu", effort="fast", **options).model


def _of_masks(kind, *operands, shape=IMAGE):
    return lambda b: b.op("CAST", [b.op(kind, [each or b.mask() for each in operands], shape, "bool")])


OTHER_CASES = {
    **{kind: lambda b, kind=kind: b.op(kind, [b.whole()]) for kind in ("CEIL", "FLOOR", "ROUND", "SIGN")},
    **{
        kind: lambda b, kind=kind: b.op(kind, [b.whole(), np.full(IMAGE, 2.0)])
        for kind in ("ATAN2", "FLOOR_DIV", "FLOOR_MOD")
    },
    **{kind: _of_masks(kind, None, None) for kind in ("LOGICAL_AND", "LOGICAL_OR")},
    **{kind: _of_masks(kind, None, [3], shape=IMAGE[:3]) for kind in ("REDUCE_ALL", "REDUCE_ANY")},
    "LOGICAL_NOT": _of_masks("LOGICAL_NOT", None),
    "CAST": lambda b: b.op("CAST", [b.mask()]),
    "CUMSUM": lambda b: b.op("CUMSUM", [b.x(), 1], IMAGE),
    "ONE_HOT": lambda b: b.op("ONE_HOT", [b.x((1,), 0, 5, "int32"), 5, 1.0, 0.0], (1, 5), axis=-1),
    "DYNAMIC_UPDATE_SLICE": lambda b: b.op(
        "DYNAMIC_UPDATE_SLICE", [b.x(), b.y((1, 2, 6, 4)), b.x((4,), 0, 1, "int32")], IMAGE
    ),
}


def claimed(precision):
    kinds = {kind for kind, precisions in TARGETS["gpu"].kernels.items() if precision in precisions}
    return [(CASES | OTHER_CASES)[kind] for kind in sorted(kinds - {"QUANTIZE", "DEQUANTIZE", "STABLEHLO_COMPOSITE"})]


def test_each_claimed_float_kernel_is_right():
    model, arrays = side_by_side(claimed("float32"))
    assert below(45, model, model, arrays) == {}


@pytest.mark.parametrize(
    ("precision", "options", "least"),
    [
        ("int8", {"mode": "int8"}, 25),
        ("dynamic", {}, 35),
        ("dynamic", {"granularity": "per-tensor"}, 35),
        ("dynamic", {"mode": "float16"}, 35),
        ("dynamic", {"weights": "int4", "block_size": 32}, 14),
    ],
)
def test_each_claimed_quantized_kernel_is_right(precision, options, least):
    model, arrays = side_by_side(claimed(precision))
    assert below(least, model, quantized(model, arrays, **options), arrays) == {}


@pytest.mark.parametrize("name", HAZARDS)
def test_the_default_target_avoids_a_hazard(name):
    case, options = HAZARDS[name]
    model, arrays = build(case)
    result = qtool.quantize(model, arrays, effort="fast", **options).model
    assert below(30, result, result, arrays) == {}


@pytest.mark.parametrize(
    "name", ["stride", "groups", "flattened rows", "table of one scale", "table in int8", "unpacked matrix"]
)
def test_a_hazard_is_still_real(name, monkeypatch):
    """If this fails, LiteRT has mended it."""
    monkeypatch.setattr(gpu_hazards, "avoid_hazards", lambda _: None)
    case, options = HAZARDS[name]
    model, arrays = build(case)
    result = qtool.quantize(model, arrays, effort="fast", **options).model
    if name != "unpacked matrix":
        assert below(10, result, result, arrays)
    elif litert.VERSION >= (2, 5):
        assert below(45, result, result, arrays) == {}
    else:
        with pytest.raises(RunError, match=r"cannot load it.*Shape mismatch"):
            figures(result, result, arrays)


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
def test_the_slices_for_a_mirrored_padding_run_on_it(mode):
    model, arrays = build(mirrored)
    assert below(30, model, qtool.quantize(model, arrays, mode=mode, effort="fast").model, arrays) == {}


@pytest.mark.parametrize("mode", ["int8", "dynamic", "weight-only"])
def test_the_fast_spellings_run_on_it(mode):
    model, arrays = side_by_side(
        [shuffled_halves, padded_pool(), padded_convolution(), large_filter(), large_filter(stride=2), *VECTORS]
    )
    assert below(25, model, qtool.quantize(model, arrays, mode=mode, effort="fast").model, arrays) == {}


def test_a_larger_window_is_no_hazard():
    model, arrays = side_by_side([convolution(3, stride=2), convolution(3, groups=2)])
    assert below(35, model, quantized(model), arrays) == {}


def test_overflows_are_repaired_without_data():
    model, arrays = side_by_side(OVERFLOWS)
    assert len(below(10, model, model, arrays)) == len(OVERFLOWS)
    assert below(45, model, quantized(model), arrays) == {}


def test_what_it_miscomputes_is_legalized():
    model, arrays = side_by_side(MISCOMPUTED)
    mended = len(MENDED_IN_2_5) if litert.VERSION >= (2, 5) else 0
    assert len(below(20, model, model, arrays)) == len(MISCOMPUTED) - mended
    assert below(35, model, quantized(model), arrays) == {}


def test_a_logarithm_stays_finite_below_the_range_of_float16():
    model, arrays = build(lambda b: b.dense(b.op("LOG", [b.op("ADD", [b.op("RELU", [b.x()]), 2e-8])]), 8))
    assert below(15, model, model, arrays) != {}
    assert below(15, model, quantized(model), arrays) == {}


def test_a_sigmoid_that_is_silent_on_made_up_samples_is_no_mismatch():
    model = build(lambda b: b.op("LOGISTIC", [b.op("SUB", [b.dense(b.x(), 300), 20.0])]))[0]
    assert qtool.quantize(model, target="gpu").report["proved_on"] == "gpu"


def test_what_it_declines_is_legalized():
    model, arrays = side_by_side([*DECLINED, share_of_sum])
    assert below(35, model, quantized(model, arrays), arrays) == {}


def test_a_loop_over_a_tensor_list_is_written_out():
    model = keras_models.recurrent(collects_in_list=True)
    for tensor in (tensor for tensor in model.tensors() if tensor.dtype == "variant"):
        tensor.extras = {"variant_tensors": [{"shape": (0, 8), "type": "float32", "has_rank": True}]}
    assert qtool.quantize(model, target="gpu").report["proved_on"] == "gpu"


def test_the_commands_run_on_it(cli, tmp_path):
    model, (array,) = build(lambda b: b.op("LOG_SOFTMAX", [b.dense(b.x((1, 64)), 32)]))
    qtool.save(model, path := tmp_path / "model.tflite")
    np.save(data := tmp_path / "data.npy", array)
    output = tmp_path / "gpu.tflite"
    for flags in ((), ("--calibration", data)):
        assert cli("quantize", path, "--target", "gpu", "-o", output, "--json", *flags).report["proved_on"] == "gpu"
    assert cli("check", output, "--target", "gpu", "--json").report["ran_on"] == "gpu"
    whole, split = (
        cli("compare", path, each, "--data", data, "--runtime", "gpu", "--json").report for each in (output, path)
    )
    assert 35 < whole["sqnr_db"] < split["sqnr_db"] < 90  # float16 shows
    assert ["leaves 1 to the CPU" in " ".join(report["warnings"]) for report in (whole, split)] == [False, True]
    with pytest.raises(RunError, match=r"leaves 1 to the CPU \(LOG_SOFTMAX"):
        gpu.WHOLE_GPU.open(Program(model))


def test_a_bundle_decodes_on_the_gpu_backend(cli, tmp_path):
    for name in ("litert_lm", "litert_lm_builder", "tokenizers", "sentencepiece"):
        pytest.importorskip(name, reason="needs the extras lm and litert-lm")
    output = tmp_path / "gpu.litertlm"
    flags = ("--target", "gpu", "--weights", "int4", "--block-size", "32", "-o", output, "--json")
    assert cli("quantize", write_bundle(tmp_path, Layout()), *flags).report["proved_on"] == "gpu"
    assert cli("check", output, "--target", "gpu", "--json").report["loaded_on"] == ["LiteRT-LM's GPU backend"]
