"""Follows the error through a graph: how much each operator adds, and what that alone does to the outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np

from qtool.analysis.comparison.matching import Wiring, match_tensors
from qtool.analysis.comparison.pairing import Pair, Reordered
from qtool.analysis.comparison.stages import SpilledValues, StageProbe, Values, in_stages
from qtool.analysis.comparison.tensor_meter import TensorMeter
from qtool.data import SampleSet
from qtool.evaluation.metric import shaped_like
from qtool.evaluation.parts import output_parts
from qtool.evaluation.postprocessing import OutputPostprocessing
from qtool.evaluation.sensitivity import Sessions
from qtool.evaluation.sqnr import energies, rounded_decibels
from qtool.kernels import thread_count
from qtool.model import Array, Model, Tensor
from qtool.model.origins import stored_origins
from qtool.progress import Progress
from qtool.runtime import RunError
from qtool.runtime.litert import Program, to_real
from qtool.runtime.steps import is_ordered, run_samples
from qtool.workers import share_out

Steps = list[list[Array]]  # for each step, a value for each output

# A sample costs a run for each tensor. This many elements touched keeps the whole to a few seconds.
_WORK = 1_000_000_000
_MOST_WORK = 16 * _WORK  # about a minute, past which even the fewest samples are cut down
_WORK_OF_AN_OPERATOR = 4000
_SAMPLES = (4, 128)
_MOST_WORST = 32
_MOST_THREADS = 4  # each has a session of its own


class Episode(NamedTuple):
    """Samples that run one after another from the initial state: one alone, or the start of a sequence."""

    samples: SampleSet
    indices: Sequence[int]
    weight: float  # how many such it stands for


def choose_episodes(sets: list[SampleSet], worst: list[int], count: int) -> list[Episode]:
    """A quarter are the samples with the most error, so that a rare fault is seen. The others stand for the rest."""
    if is_ordered(sets[0]):
        sets = sets[:count]
        return [Episode(samples, range(min(count // len(sets), len(samples))), 1) for samples in sets]
    (samples,) = sets
    worst = worst[: min(count // 4, _MOST_WORST)]
    rest = np.delete(np.arange(len(samples)), worst)
    spread = rest[np.linspace(0, rest.size - 1, min(count - len(worst), rest.size)).round().astype(int)].tolist()
    return [Episode(samples, [i], 1) for i in worst] + [Episode(samples, [i], rest.size / len(spread)) for i in spread]


class _Probes(NamedTuple):
    """Of one stage."""

    stage: list[Tensor]
    own: StageProbe  # it ends with the stage
    own_sessions: Sessions
    onward: StageProbe  # it ends with the graph
    onward_sessions: list[Sessions]  # for each thread


class Trace:
    def __init__(
        self,
        pair: Pair,
        original: Program,
        quantized: Program,
        model: Model,
        kernels: str,
        postprocessing: OutputPostprocessing,
    ) -> None:
        """`model` is the quantized one; its program may hold a simulation of it."""
        self._pair, self._path = pair, model.path
        self.wiring, self.twin_wiring = Wiring(pair.original), Wiring(pair.quantized)
        origins = {t: o for t, o in (stored_origins(model) or {}).items() if o.graph == pair.original_index}
        matches, self.matching = match_tensors(self.wiring, self.twin_wiring, origins)
        self.meters = [TensorMeter(match, self.wiring, self.twin_wiring) for match in matches]
        self._postprocessing = postprocessing
        self._parts = [part for part in output_parts(pair.original) if part.output not in postprocessing.ignored]
        self._episodes: list[Episode] = []
        self._arithmetic = sum(tensor.size // (16 if tensor.is_constant else 1) for tensor in pair.original.tensors)
        self._overhead = _WORK_OF_AN_OPERATOR * (len(pair.original.operators) + 2 * len(pair.original.inputs))

        self._meters = {meter.match.original: meter for meter in self.meters}
        self._original, self._stack = original.model, ExitStack()
        self._stages: list[list[Tensor]] = []
        self._latest: _Probes | None = None
        self._spilled: dict[tuple[int, ...], list[tuple[list[Array], Values]]] = {}  # by an episode's indices
        self._float_sessions = Sessions(original, pair.original_index)
        self._quantized_sessions = Sessions(quantized, pair.quantized_index, kernels)
        running = dict(zip(pair.quantized.tensors, quantized.model.graphs[pair.quantized_index].tensors, strict=False))
        self._running = {match.original: running[match.quantized] for match in matches}

    def close(self) -> None:
        self._latest = None
        self._stack.close()

    def affordable_samples(self) -> int:
        """Decided by the graph and not by a clock, so that a report is the same from run to run."""
        work = 1 + (self._arithmetic + self._overhead) * (len(self.meters) + 20)
        return max(min(int(np.clip(_WORK // work, *_SAMPLES)), _MOST_WORK // work), 1)

    @np.errstate(all="ignore")
    def measure(self, episodes: list[Episode], progress: Progress) -> None:
        self._episodes = episodes
        self._stages = in_stages(self._pair.original, list(self._meters), is_ordered(episodes[0].samples))
        for episode in episodes:
            self._observe(episode)
        totals = {tensor: np.zeros((len(self._parts), 2)) for tensor in self._meters}
        for before, episode in enumerate(episodes):
            for done, figures in enumerate(self._follow(episode), before * len(self._stages) + 1):
                progress("Tracing the error", done, len(episodes) * len(self._stages))
                for tensor, parts in figures.items():
                    totals[tensor] += episode.weight * parts
        for tensor, meter in self._meters.items():
            meter.effect_db = _worst(totals[tensor])

    @np.errstate(all="ignore")
    def effect_of_clipping(self, meter: TensorMeter) -> float:
        """The outputs' SQNR if nothing happens but that one tensor is clipped. Ahead of a ReLU that is harmless."""
        tensor = meter.match.original
        probes = self._probes_of(next(stage for stage in self._stages if tensor in stage))

        def effect(episode: Episode) -> Array:
            expected, exact = map(list, zip(*self._float_steps(episode), strict=True))
            clipped = [self._fed(probes, step) for step in exact]
            for step in clipped:
                step[tensor] = meter.unscaled(meter.kept(meter.scaled(step[tensor])))
            return episode.weight * self._probe(episode, probes, clipped, [tensor], expected)[tensor]

        return _worst(np.sum(list(map(effect, self._episodes)), axis=0))

    def _observe(self, episode: Episode) -> None:
        for _, values in self._float_steps(episode):
            for tensor, meter in self._meters.items():
                meter.observe(meter.scaled(values[tensor]))

    def _follow(self, episode: Episode) -> Iterator[dict[Tensor, Array]]:
        """Stage by stage: the signal and noise in each part of the outputs, with each tensor's own error alone."""
        episode = episode._replace(samples=episode.samples.holding(episode.indices))  # each run would read them again
        expected, exact = map(list, zip(*self._float_steps(episode), strict=True))
        result, stored = map(list, zip(*self._quantized_steps(episode), strict=True))
        unharmed = self._energies(episode, expected, expected)
        for stage in self._stages:
            probes = self._probes_of(stage)
            alone, disturbed = self._own_errors(episode, probes, exact, stored)
            figures = dict.fromkeys(stage, unharmed)
            for tensor, probed in self._probe(episode, probes, alone, disturbed, expected).items():
                # Where float kernels fail or overflow on the error, integer ones saturate: the real result stands in.
                figures[tensor] = probed if np.isfinite(probed).all() else self._energies(episode, expected, result)
            yield figures

    def _own_errors(
        self, episode: Episode, probes: _Probes, exact: list[Values], stored: list[Values]
    ) -> tuple[list[Values], list[Tensor]]:
        """The float values, with its own error in each tensor of the stage, and those tensors that have any."""
        stage, session = probes.stage, probes.own_sessions.fresh()
        needed = [tensor for tensor in dict.fromkeys([*probes.own.inputs, *stage]) if tensor in self._meters]
        actual = [
            {t: self._real(t, codes[t], step[t]) for t in needed} for codes, step in zip(stored, exact, strict=True)
        ]
        fed = [{tensor: self._meters[tensor].unscaled(step[tensor]) for tensor in needed} for step in actual]
        runs = run_samples(probes.own.runner(session, fed, set(stage)), episode.samples, episode.indices)
        alone: list[Values] = []
        disturbed: set[Tensor] = set()
        for _, index, floats, got in zip(runs, episode.indices, exact, actual, strict=True):
            values, tokens = self._fed(probes, floats), episode.samples.real_tokens(index)
            for tensor, computed in zip(stage, probes.own.computed, strict=True):
                meter = self._meters[tensor]
                wanted, ideal = meter.scaled(values[tensor]), meter.scaled(session.read(computed))
                if not np.array_equal(own := meter.add(wanted, got[tensor], ideal, episode.weight, tokens), wanted):
                    values[tensor] = meter.unscaled(own)
                    disturbed.add(tensor)
            alone.append(values)
        return alone, [tensor for tensor in stage if tensor in disturbed]

    def _probe(
        self, episode: Episode, probes: _Probes, values: Sequence[Values], tensors: list[Tensor], expected: Steps
    ) -> dict[Tensor, Array]:
        """The signal and noise in each part of the outputs, with each of these tensors overwritten in turn."""
        figures = {tensor: np.full((len(self._parts), 2), np.inf) for tensor in tensors}
        idle = probes.onward_sessions[::-1]

        @np.errstate(all="ignore")
        def work(mine: Iterator[Tensor]) -> None:
            sessions = idle.pop()
            for tensor in mine:
                runner = probes.onward.runner(sessions.fresh(), values, [tensor])
                with suppress(RunError):
                    outputs = list(run_samples(runner, episode.samples, episode.indices))
                    figures[tensor] = self._energies(episode, expected, outputs)

        # The overhead is Python's, and threads would only take turns at it.
        share_out(work, tensors, min(thread_count(), _MOST_THREADS) if self._arithmetic > self._overhead else 1)
        return figures

    def _fed(self, probes: _Probes, values: Values) -> dict[Tensor, Array]:
        return {tensor: values[tensor] for tensor in {*probes.onward.inputs, *probes.stage} if tensor in self._meters}

    def _probes_of(self, stage: list[Tensor]) -> _Probes:
        """Only the latest stage's are kept."""
        if self._latest is None or self._latest.stage is not stage:
            self.close()
            own, onward = (
                StageProbe(self._original, self._pair.original_index, stage, list(self._meters), outputs)
                for outputs in (stage, self._pair.original.outputs)
            )
            for probe in (own, onward):
                self._stack.enter_context(probe.program)
            sessions = [onward.sessions() for _ in range(_MOST_THREADS)]
            self._latest = _Probes(stage, own, own.sessions(keep_tensors=True), onward, sessions)
        return self._latest

    def _energies(self, episode: Episode, expected: Steps, actual: Steps) -> Array:
        read, unpadded = self._postprocessing.comparable, episode.samples.without_padding
        steps = [
            read(*unpadded(index, wanted, shaped_like(wanted, got)))
            for index, wanted, got in zip(episode.indices, expected, actual, strict=True)
        ]
        figures = [[energies(part.of(wanted), part.of(got)) for part in self._parts] for wanted, got in steps]
        return np.asarray(np.sum(figures, axis=0))

    def _float_steps(self, episode: Episode) -> Iterable[tuple[list[Array], Values]]:
        """A large model's values lie in scratch files anyway, so those of a few episodes are kept."""
        if kept := self._spilled.get(key := tuple(episode.indices)):
            return kept
        runs = run_samples(self._float_sessions.fresh(), episode.samples, episode.indices)
        steps = ((outputs, self._values(self._float_sessions, list(self._meters))) for outputs in runs)
        is_kept = len(self._stages) > 1 and len(self._episodes) <= _SAMPLES[0]
        return self._spilled.setdefault(key, list(steps)) if is_kept else steps

    def _quantized_steps(self, episode: Episode) -> Iterator[tuple[list[Array], Values]]:
        runner = Reordered(self._quantized_sessions.fresh(), self._pair)
        for outputs in run_samples(runner, episode.samples, episode.indices):
            yield outputs, self._values(self._quantized_sessions, list(self._running.values()))

    def _values(self, sessions: Sessions, tensors: list[Tensor]) -> Values:
        """Of the latest run. A model that takes several stages is too large to stay in memory."""
        session = sessions.latest
        assert session is not None
        if len(self._stages) <= 1:
            return dict(zip(self._meters, map(session.read, tensors), strict=True))
        sessions.latest = None
        return SpilledValues(dict(zip(self._meters, session.views(tensors), strict=True)))

    def _real(self, tensor: Tensor, stored: Array, exact: Array) -> Array:
        twin = self._running[tensor]
        if stored.size != exact.size:
            raise RunError(self._path, f"{twin.name!r} has another shape in each model", "Check the pair.")
        return shaped_like([exact], [to_real(twin, stored).astype(np.float32, copy=False)])[0]


def _worst(parts: Array) -> float:
    return min(rounded_decibels(signal, noise) for signal, noise in parts)
