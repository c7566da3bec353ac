from collections import Counter

import pytest

from tests.fuzz.graph_maker import make_case
from tests.fuzz.graphs import OPTIONS, faults_in, measure, options_for

SEEDS = range(len(OPTIONS) + 3)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_runs_alike_on_every_kernel_set_and_effort_does_no_harm(tmp_path, seed):
    figures = measure(seed, tmp_path)
    assert list(faults_in(figures, options_for(seed))) == [], figures


def test_the_short_run_has_each_hard_structure():
    found = Counter()
    for model in (make_case(seed).model for seed in SEEDS):
        filters = [
            [op.operand(1) for op in graph.operators if op.kind in ("CONV_2D", "FULLY_CONNECTED")]
            for graph in model.graphs
        ]
        buffers = [{tensor.data for tensor in each} for each in filters]
        graph = model.graphs[0]
        found["weights shared in a graph"] += len(buffers[0]) < len(filters[0])
        found["weights shared by signatures"] += bool(buffers[1:] and buffers[0] & buffers[1])
        found["a dead channel"] += any(not channel.any() for tensor in filters[0] for channel in tensor.real())
        found["several readers"] += any(len(ops) > 2 and not t.is_constant for t, ops in graph.consumers().items())
        found["several outputs"] += len(graph.outputs) > 1
        found["an output that is also read"] += any(graph.consumers().get(tensor) for tensor in graph.outputs)
    assert min(found.values()) >= 2, found


@pytest.mark.parametrize(
    ("normal", "faults"),
    [
        ((28, 29), []),
        ((26, 26), ["normal is worse than fast"]),
        ((40, 35), ["the kernel sets disagree at normal"]),
        ((90, 70), []),
        ((30, float("nan")), ["normal is destroyed"]),
    ],
)
def test_the_fuzzer_notices(normal, faults):
    figures = {"fast": {"xnnpack": 30, "builtin": 30}, "normal": dict(zip(("xnnpack", "builtin"), normal, strict=True))}
    assert list(faults_in(figures, {})) == faults
