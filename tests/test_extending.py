"""The recipes in CONTRIBUTING.md: a target, a technique and a metric are each one piece and a line in a list."""

import subprocess
import sys
from typing import ClassVar

import numpy as np
import pytest

import qtool
from qtool import techniques
from qtool.evaluation.tasks import TASKS
from qtool.evaluation.tasks.task import Figure, Task
from qtool.targets import TARGETS
from qtool.targets.kernels import kernel_table
from qtool.targets.target import Target
from qtool.techniques.technique import Technique, has_integer_activations
from tests.support.builder import Builder
from tests.support.paths import ROOT


def narrow_layers(view):
    if view.op.kind == "FULLY_CONNECTED" and view.op.outputs[0].shape[-1] % 8:
        yield view.finding("warning", "width", "the toy is slow on this width", "Use a multiple of 8.")


class Toy(Target):
    name = title = "toy"
    evidence = "read"
    modes = ("int8",)
    wider_types = ("float32",)
    kernels = kernel_table({"float32 int8": "FULLY_CONNECTED", "float32": "TANH QUANTIZE DEQUANTIZE"})
    weight_schemes: ClassVar = {"int8": {"*": "8t"}}
    conversions: ClassVar = {"float32": ("int8",), "int8": ("float32",)}
    operator_rules = (narrow_layers,)


TOY = Toy()


class LargestError(Task):
    figures: ClassVar = {"largest": Figure(higher_is_better=False)}

    def measure(self, reference, actual, truth):
        return float(np.abs(reference[0] - actual[0]).max())

    def summarize(self, records):
        return {"largest": max(records)}


def symmetric_ranges(stretch):
    def edit(prepared, context):
        for tensor, (low, high) in prepared.as_chosen().ranges.items():
            prepared.chosen_ranges[tensor] = -stretch * max(-low, high), stretch * max(-low, high)
        return True

    return Technique("symmetric", has_integer_activations, edit=edit)


@pytest.fixture
def case():
    b = Builder()
    return b.model(b.dense(b.op("TANH", [b.dense(b.dense(b.dense(b.input((1, 16)), 16), 16), 16)]), 5)), b.samples(96)


def test_a_new_target(case, monkeypatch):
    monkeypatch.setitem(TARGETS.places, "toy", f"{__name__}:TOY")
    result = qtool.quantize(*case, target="toy")
    assert [(op["type"], op["reason"]) for op in result.report["wide_operators"]] == [
        ("TANH", "toy has no int8 kernel for TANH")
    ]
    assert {t.quantization.scale.size for t in result.model.tensors() if t.quantization} == {1}
    assert result.report["sqnr_db"] > 25
    assert [finding["rule"] for finding in qtool.check(result.model, "toy")["findings"]] == ["width"]


def test_a_kernel_that_a_target_does_not_list_is_not_claimed(monkeypatch):
    monkeypatch.setitem(TARGETS.places, "toy", f"{__name__}:TOY")
    b = Builder()
    with pytest.raises(qtool.GateError, match="no kernel for FLOOR"):
        qtool.quantize(b.model(b.op("FLOOR", [b.dense(b.input((1, 4)), 8)])), b.samples(), target="toy")


def test_the_command_line_offers_what_is_in_the_lists():
    script = """
from qtool.evaluation.tasks import TASKS
from qtool.targets import TARGETS
TARGETS.places["toy"], TASKS.places["peak"] = "tests.test_extending:TOY", "tests.test_extending:LargestError"
from qtool.cli.main import run
run(["quantize", "--help"])
"""
    text = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert "|toy]" in text
    assert "|peak]" in text


@pytest.mark.parametrize(("stretch", "kept"), [(1, True), (50, False)])
def test_a_new_technique_is_used_unless_it_harms(case, stretch, kept):
    last_but_gptq = len(techniques.TECHNIQUES) - 1
    techniques.TECHNIQUES.insert(last_but_gptq, symmetric_ranges(stretch))
    try:
        result = qtool.quantize(*case)
    finally:
        del techniques.TECHNIQUES[last_but_gptq]
    layers = [op for op in result.model.operators() if op.kind == "FULLY_CONNECTED"]
    assert {"name": "symmetric", "kept": kept} in result.report["steps"]
    assert all(abs(op.outputs[0].quantization.zero_point[0]) <= 1 for op in layers) == kept
    assert result.report["sqnr_db"] > 30


def test_a_new_metric_is_reported_gated_and_steers_the_search(case, monkeypatch):
    monkeypatch.setitem(TASKS.places, "peak", f"{__name__}:LargestError")
    model, data = case
    plain = qtool.quantize(model, data, task="peak", prefer="integer")
    assert (plain.report["task"]["headline"], plain.report["wide_operators"]) == ("largest", [])

    goal = {"largest": 0.8 * plain.report["task"]["figures"]["largest"]}
    assert not qtool.compare(model, plain.model, data, task="peak", goal=goal)["ok"]
    steered = qtool.quantize(model, data, task="peak", goal=goal)
    assert steered.report["wide_operators"]
    assert qtool.compare(model, steered.model, data, task="peak", goal=goal)["ok"]
