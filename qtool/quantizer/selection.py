"""Which samples a step uses, and how they are handed to threads."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from qtool.data import DataOptions, SampleSet, open_data
from qtool.model import Array, Model
from qtool.quantizer.draft import Progress, no_progress
from qtool.runtime.steps import Runner, is_ordered, run_samples
from qtool.workers import share_out

SampleId = tuple[SampleSet, int]
Feedback = tuple[int, int, int]  # a graph, its output, and the input that this is fed back as
AnyRunner = TypeVar("AnyRunner", bound=Runner)

_MAX_HELD_BACK = 48
_JUDGED_STEPS = 256


class Pick(NamedTuple):
    samples: SampleSet
    indices: Sequence[int]


def open_samples(model: Model, data: Any, options: DataOptions) -> tuple[list[SampleSet], list[str]]:
    """The sets, and a warning if they had to be taken as sequences: no runtime resets resource variables."""
    initializers = {graph for op in model.operators() if op.kind == "CALL_ONCE" for graph in op.subgraphs.values()}
    later = (op for graph in model.graphs if graph not in initializers for op in graph.operators)
    if options.sequence or options.state or all(op.kind != "ASSIGN_VARIABLE" for op in later):
        return open_data(model, data, options), []
    warning = "The model keeps variables between runs, so the samples were taken as one --sequence for each DATA."
    return open_data(model, data, options._replace(sequence=True)), [warning]


def everything(sets: Sequence[SampleSet]) -> list[Pick]:
    return [Pick(samples, range(len(samples))) for samples in sets]


def feedback_of(sets: Sequence[SampleSet]) -> list[Feedback]:
    return sorted({(samples.graph_index, *link) for samples in sets for link in samples.feedback})


def sample_ids(picks: Sequence[Pick]) -> list[SampleId]:
    return [(samples, index) for samples, indices in picks for index in indices]


def spread(indices: Sequence[int], count: int) -> list[int]:
    """Evenly spaced, because data is often sorted by class."""
    count = min(count, len(indices))
    return [indices[(2 * position + 1) * len(indices) // (2 * count)] for position in range(count)]


def at_most(picks: Sequence[Pick], count: int) -> list[Pick]:
    """So many for each graph. A sequence keeps its first steps, since later ones depend on them."""
    thinned = []
    for pick in picks:
        share = -(-count // sum(other.samples.graph_index == pick.samples.graph_index for other in picks))
        indices = pick.indices[:share] if is_ordered(pick.samples) else spread(pick.indices, share)
        thinned.append(pick._replace(indices=indices))
    return thinned


def hold_back(picks: Sequence[Pick], events: Sequence[SampleId] = ()) -> tuple[list[Pick], list[Pick]]:
    """(for fitting, for judging). Sequences, very small sets and rare `events` cannot be spared, and serve as both."""
    fitting, judging = [], []
    for samples, indices in picks:
        if is_ordered(samples) or len(indices) < 12:
            fitting.append(Pick(samples, indices))
            judging.append(Pick(samples, indices[:_JUDGED_STEPS]))
        else:
            held = spread(indices, min(max(len(indices) // 6, 4), _MAX_HELD_BACK))
            rare = {index for owner, index in events if owner is samples}
            fitting.append(Pick(samples, sorted(set(indices) - set(held) | rare)))
            judging.append(Pick(samples, sorted({*held, *sorted(rare)[: len(held)]})))
    return fitting, judging


def run_picks(
    picks: Sequence[Pick],
    open_runner: Callable[[int], AnyRunner],
    visit: Callable[[AnyRunner, SampleId, list[Array]], None],
    threads: int,
    progress: Progress = no_progress,
    step: str = "",
) -> list[AnyRunner]:
    """Runs every sample, and calls `visit` with its outputs on the same thread. Returns the runners that it opened.

    `open_runner` takes a graph's index. Each sequence gets a runner of its own, so that it starts from a clean state.
    """
    jobs = [
        Pick(samples, run)
        for samples, indices in picks
        for run in ([indices] if is_ordered(samples) else ([index] for index in indices))
    ]
    total, done = sum(len(job.indices) for job in jobs), itertools.count(1)

    def work(mine: Iterator[Pick]) -> list[AnyRunner]:
        latest: dict[int, AnyRunner] = {}
        # Ahead of the first item, so that no other thread starts until this one is ready.
        if jobs and not is_ordered(first := jobs[0].samples):
            latest[first.graph_index] = open_runner(first.graph_index)
        opened = list(latest.values())
        for samples, indices in mine:
            if is_ordered(samples) or samples.graph_index not in latest:
                latest[samples.graph_index] = open_runner(samples.graph_index)
                opened.append(latest[samples.graph_index])
            runner = latest[samples.graph_index]
            for index, outputs in zip(indices, run_samples(runner, samples, indices), strict=True):
                visit(runner, (samples, index), outputs)
                progress(step, next(done), total)
        return opened

    return [runner for opened in share_out(work, jobs, threads) for runner in opened]
