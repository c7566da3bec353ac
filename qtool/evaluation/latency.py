"""Times models on this machine. A time is reported or gated, and never decides what qtool writes."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, TypedDict

from qtool.model import Array, Graph, Model
from qtool.runtime.litert import Program
from qtool.targets.costs import Costs, Kernel
from qtool.targets.target import Target
from qtool.transforms.cut import before_opaque_operators, has_opaque_operators

# The best of so many rounds is within a few percent of the best of thousands. A model that takes seconds gets two.
_ROUNDS, _SECONDS, _LONG_SECONDS = 5, 0.01, 1.0
# Timing varies by less than this ratio, and no application notices this many milliseconds.
_SLOWER, _NOTICEABLE_MS = 1.1, 0.02
_BLAMED_SHARE = 0.1  # of a model's time, by the target's costs; less cannot explain that ratio


class Latency(TypedDict):
    ratio: float | None
    float_ms: float | None
    quantized_ms: float | None
    undelegated: dict[str, int]


class Timed(NamedTuple):
    model: Model
    graph_index: int = 0
    file: Path | None = None  # that holds exactly this model


def measure_latency(original: Timed, quantized: Timed, target: Target, sample: Sequence[Array] | None) -> Latency:
    """A report's `latency`. Times are None without a sample, and for a target that is not LiteRT on a CPU."""
    graph = quantized.model.graphs[quantized.graph_index]
    left = _undelegated(graph, target.costs) if target.costs else []
    latency = Latency(ratio=None, float_ms=None, quantized_ms=None, undelegated=dict(_by_label(left).most_common()))
    if sample is not None and target.costs:
        before, after = time_in_turns([original, quantized], sample)
        latency["ratio"] = round(after / before, 2)
        latency["float_ms"], latency["quantized_ms"] = round(1e3 * before, 4), round(1e3 * after, 4)
    return latency


def is_slower(latency: Latency) -> bool:
    """Whether the quantized model was measured to be slower than the float one, beyond doubt."""
    extra_ms = (latency["quantized_ms"] or 0) - (latency["float_ms"] or 0)
    return (latency["ratio"] or 0) > _SLOWER and extra_ms > _NOTICEABLE_MS


def why_slower(graph: Graph, costs: Costs) -> str:
    """A sentence on a quantized graph. A few cheap operators that the delegate leaves must not get the blame."""
    left = _undelegated(graph, costs)
    if sum(map(costs.nanoseconds, left)) <= _BLAMED_SHARE * sum(map(costs.total, graph.with_callees())):
        return (
            f"{costs.delegate} takes all its costly operators, so it may be faster on your device. Some CPUs, such as "
            "x86 ones without VNNI, compute int8 no faster than float."
        )
    kinds = _by_label(left).most_common(3)
    return f"{costs.delegate} does not take {', '.join(f'{count} {kind}' for kind, count in kinds)}."


def _undelegated(graph: Graph, costs: Costs) -> list[Kernel]:
    return [kernel for each in graph.with_callees() for kernel in costs.undelegated(each)]


def _by_label(kernels: Sequence[Kernel]) -> Counter[str]:
    return Counter(kernel.op.label for kernel in kernels)


def time_in_turns(models: Sequence[Timed], sample: Sequence[Array]) -> list[float]:
    """Each model's best time in seconds, on one thread. They take turns, so that a busy moment slows them all."""
    runs: list[list[tuple[float, float]]] = [[] for _ in models]  # wall and CPU time
    # Where quantizing replaced a custom operator, the other model must not be timed on a part of its work.
    end_early = all(has_opaque_operators(each.model) for each in models)
    with ExitStack() as stack:
        sessions = []
        for model, index, file in models:
            runnable = before_opaque_operators(model) if end_early else model
            sessions.append(stack.enter_context(Program(runnable, file if runnable is model else None)).session(index))
            sessions[-1].invoke(sample)
        rounds, spent = 0, 0.0
        while rounds < 2 or spent < (_LONG_SECONDS if rounds < _ROUNDS else _SECONDS):
            for session, own in zip(sessions, runs, strict=True):
                cpu_start, start = time.thread_time(), time.perf_counter()
                session.repeat()
                own.append((time.perf_counter() - start, time.thread_time() - cpu_start))
                spent += own[-1][0]
            rounds += 1
    return list(map(best_time, runs))


def best_time(runs: Sequence[tuple[float, float]]) -> float:
    """On a busy machine every run may be interrupted, which CPU time leaves out.

    But that clock can stand still for a whole run in a virtual machine, so only its median counts. Windows keeps it in
    steps of 16 ms.
    """
    walls, cpus = zip(*runs, strict=True)
    cpu = sorted(cpus)[len(cpus) // 2]
    return min(*walls, cpu if cpu > 0 and os.name != "nt" else math.inf)
