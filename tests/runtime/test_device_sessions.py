import sys

import numpy as np
import pytest

from qtool.errors import MissingExtraError
from qtool.runtime import RUNTIMES, RunError
from qtool.runtime.litert import Program
from qtool.runtime.micro import MicroSession
from tests.support.devices import outputs
from tests.support.operator_cases import build


@pytest.mark.parametrize(("module", "package"), [("tflite_micro", "tflite-micro"), ("onert", "onert")])
def test_a_missing_extra_gives_the_install_line(module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=f"pip install {package}"):
        RUNTIMES[package].open(Program(build("ADD")[0]))


@pytest.mark.parametrize("runtime", ["tflite-micro", "onert"])
def test_a_refusal_points_to_check(runtime):
    with pytest.raises(RunError, match=f"cannot load it.*qtool check --target {runtime}"):
        outputs(*build("TOPK_V2"), runtime)


def test_micro_keeps_state_unless_reset():
    pytest.importorskip("tflite_micro")
    model, [samples] = build("UNIDIRECTIONAL_SEQUENCE_LSTM")
    session = MicroSession(model)
    first, continued, again = (session.run([samples[0]], reset)[0] for reset in (True, False, True))
    assert np.array_equal(first, again)
    assert not np.allclose(first, continued)


def test_onert_is_told_the_size_of_a_dynamic_axis():
    model, [samples] = build("ABS")
    for tensor in model.tensors():
        tensor.shape_signature = (-1, *tensor.shape[1:])
    assert np.array_equal(outputs(model, [samples], "onert")[0], np.abs(samples))
