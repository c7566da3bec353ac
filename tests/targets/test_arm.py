"""Results on the aarch64 wheel of LiteRT, under QEMU."""

import functools
import io
import pickle

import numpy as np
import pytest

import qtool
from qtool import formats
from qtool.runtime.litert import Program
from qtool.targets.float16_arithmetic import simulated_in_float16
from tests.support import arm
from tests.support.arm_models import convolutions, long_sums, separable
from tests.support.builder import Builder
from tests.support.litert import sqnr
from tests.support.paths import ROOT

pytestmark = [
    pytest.mark.runtimes,
    pytest.mark.skipif(not arm.is_set_up(), reason="needs aarch64 LiteRT, which `make test-runtimes` sets up"),
]


def small_values():
    """Float16 has no normal number for its input's scale."""
    model, (images,) = convolutions()
    return model, [images * 1e-3]


def subnormal_weights():
    b = Builder()
    x = b.conv(b.input((1, 4, 4, 64)), 16, size=1, weights=2e-3 * b.weights(16, 1, 1, 64), bias=np.zeros(16))
    return b.model(x), [100 * b.samples(8)[0]]


IN_FLOAT32 = {
    "int8": (convolutions, {"prefer": "integer"}),
    "dynamic": (convolutions, {"mode": "dynamic"}),
    "default": (separable, {}),
}
IN_FLOAT16 = {
    "chosen": (separable, {"cpu": "pi5"}),
    "long sums": (long_sums, {"mode": "float16", "arithmetic": "float16"}),
    "beside integers": (separable, {"mode": "int8", "keep_float": "HARD_SWISH", "arithmetic": "float16"}),
    "small scales": (small_values, {"mode": "int8", "arithmetic": "float16", "allow_broken": True}),
    "subnormal weights": (subnormal_weights, {"mode": "float16", "arithmetic": "float16"}),
}


@functools.cache
def case(name):
    make, options = (IN_FLOAT32 | IN_FLOAT16)[name]
    model, (data,) = make()
    return model, qtool.quantize(model, [data], **options).model, data[:3, None]


@functools.cache
def on_arm(core):
    """The outputs of every case, from one process since it takes seconds to start."""
    names, jobs = [*IN_FLOAT32, *IN_FLOAT16], []
    for _, quantized, samples in map(case, names):
        formats.write(quantized, stream := io.BytesIO(), "tflite")
        jobs.append((stream.getvalue(), [samples.tolist()]))
    worker = [ROOT / "tests/support/old_runtime_worker.py", "ai_edge_litert", "AUTO"]
    return dict(zip(names, pickle.loads(arm.run_python(core, worker, pickle.dumps(jobs))), strict=True))


def here(model, samples):
    with Program(model) as program:
        session = program.session()
        return [np.stack([session.run([sample])[0] for sample in samples])]


@pytest.mark.parametrize(
    ("core", "name"),
    [*((core, name) for core in arm.CORES for name in IN_FLOAT32), *(("cortex-a72", name) for name in IN_FLOAT16)],
)
def test_in_float32_arm_is_as_accurate_as_this_machine(core, name):
    model, quantized, samples = case(name)
    exact = here(model, samples)
    assert sqnr(exact, on_arm(core)[name]) == pytest.approx(sqnr(exact, here(quantized, samples)), abs=0.5)


@pytest.mark.parametrize("name", IN_FLOAT16)
def test_the_simulation_loses_what_float16_does(name):
    model, quantized, samples = case(name)
    exact, actual = here(model, samples), on_arm("cortex-a76")[name]
    assert not np.array_equal(actual, on_arm("cortex-a72")[name])
    assert sqnr(exact, here(simulated_in_float16(quantized), samples)) == pytest.approx(sqnr(exact, actual), abs=2)
