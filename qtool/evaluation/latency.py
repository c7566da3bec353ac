"""Estimates the time of models on a CPU, and times them on this machine.

A time is reported or gated, and never decides what qtool writes.
"""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypedDict

from qtool.model import Array, Graph, Model
from qtool.runtime.litert import Program
from qtool.runtime.probe import probe
from qtool.targets.costs import Costs, Kernel
from qtool.targets.cpus import GENERIC
from qtool.targets.float16_arithmetic import arithmetic_of
from qtool.targets.target import Target
from qtool.transforms.canonicalize.stored_shapes import note_sample_shapes
from qtool.transforms.cut import before_opaque_operators, has_opaque_operators
from qtool.transforms.editing import Shape, has_open_length

# The best of so many rounds is within a few percent of the best of thousands. A long run varies less, and may get two.
_ROUNDS, _SECONDS, _LONG_SECONDS = 5, 0.005, 0.25
# Timing varies by less than this ratio, and no application notices this many milliseconds.
_SLOWER, _NOTICEABLE_MS = 1.1, 0.02
_LIKELY_SLOWER = 1.3  # the generic costs can be off by a third
_BLAMED_SHARE = 0.1  # of a model's time, by the target's costs; less cannot explain that ratio


class Latency(TypedDict):
    cpu: str | None
    estimated_ratio: float | None  # by that CPU's costs
    slower: bool  # noticeably, by the same
    ratio: float | None  # on this machine
    float_ms: float | None
    quantized_ms: float | None
    undelegated: dict[str, int]


class Timed(NamedTuple):
    model: Model
    graph_index: int = 0
    file: Path | None = None  # that holds exactly this model
    has_run: bool = False  # with its custom operators, which are otherwise left out


def measure_latency(original: Timed, quantized: Timed, target: Target, sample: Sequence[Array] | None) -> Latency:
    """A report's `latency`. Times need a sample, and every figure needs a target that is LiteRT on a CPU.

    A model that stands for both has no estimate.
    """
    graph, costs = quantized.model.graphs[quantized.graph_index], target.costs
    left = _undelegated(graph, costs) if costs else []
    latency = Latency(
        cpu=costs.cpu if costs else None,
        estimated_ratio=None,
        slower=False,
        ratio=None,
        float_ms=None,
        quantized_ms=None,
        undelegated=dict(_by_label(left).most_common()),
    )
    shapes = None if sample is None else [array.shape for array in sample]
    if sample is None and not has_open_length(graph):  # --input-shape may have fixed what the float model leaves open
        shapes = [tensor.shape for tensor in graph.inputs]
    if costs and original is not quantized and (before := _estimate_for(original, costs, shapes)):
        after = _estimate_for(quantized, costs, shapes)
        limit = _LIKELY_SLOWER if costs.cpu == GENERIC else _SLOWER
        latency["estimated_ratio"] = round(after / before, 2)
        latency["slower"] = after > limit * before and after - before > 1e6 * _NOTICEABLE_MS
    if costs and sample is not None:
        before, after = time_in_turns([original, quantized], sample)
        latency["ratio"] = round(after / before, 2)
        latency["float_ms"], latency["quantized_ms"] = round(1e3 * before, 4), round(1e3 * after, 4)
    return latency


def _estimate_for(timed: Timed, costs: Costs, shapes: Sequence[Shape] | None) -> float:
    model = timed.model
    ports = model.graphs[timed.graph_index].inputs
    if has_open_length(model.graphs[timed.graph_index]) or (shapes and [port.shape for port in ports] != list(shapes)):
        model = model.copy()
        for tensor in model.tensors():  # only one of the two models may have been planned for some data
            tensor.sample_shape = None
        if shapes:
            note_sample_shapes(model.graphs[timed.graph_index], shapes, probe)
    return estimate(model, costs, timed.graph_index)


def estimate(model: Model, costs: Costs, graph_index: int = 0) -> float:
    """In nanoseconds, and in the model's own arithmetic."""
    return replace(costs, arithmetic=arithmetic_of(model)).with_callees(model.graphs[graph_index])


def slowness(latency: Latency, graph: Graph, costs: Costs, remedy: str) -> str | None:
    """A warning on a quantized graph. This machine's clock has a say only where no CPU was named."""
    sentences = []
    if latency["slower"]:
        sentences += [
            f"The result is likely to be slower than the float model: by the costs of --cpu {costs.cpu}, it takes "
            f"{latency['estimated_ratio']:.1f} times as long.",
            why_slower(graph, costs),
            remedy,
        ]
    ratio, extra_ms = latency["ratio"] or 0, (latency["quantized_ms"] or 0) - (latency["float_ms"] or 0)
    if costs.cpu == GENERIC and ratio > _SLOWER and extra_ms > _NOTICEABLE_MS:
        sentences += [
            f"On this machine, the result is slower than the float model: it takes {ratio:.1f} times as long.",
            "If your device is like it, quantize with --cpu host, and otherwise name the device's CPU.",
        ]
    return " ".join(filter(None, sentences)) or None


def why_slower(graph: Graph, costs: Costs) -> str:
    """A few cheap operators that the delegate leaves must not get the blame."""
    left = _undelegated(graph, costs)
    if sum(map(costs.nanoseconds, left)) <= _BLAMED_SHARE * sum(map(costs.total, graph.with_callees())):
        return f"{costs.delegate} takes all its costly operators, but its float kernels for them are faster."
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
    end_early = all(has_opaque_operators(each.model) and not each.has_run for each in models)
    with ExitStack() as stack:
        sessions = []
        for model, index, file, _ in models:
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
