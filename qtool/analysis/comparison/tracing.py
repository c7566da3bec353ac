"""Follows the error through a graph: how much each operator adds, and what that alone does to the outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from qtool.analysis.comparison.matching import Wiring, match_tensors
from qtool.analysis.comparison.pairing import Pair, Reordered
from qtool.analysis.comparison.tensor_meter import TensorMeter
from qtool.data import SampleSet
from qtool.evaluation.metric import shaped_like
from qtool.evaluation.parts import output_parts
from qtool.evaluation.postprocessing import OutputPostprocessing
from qtool.evaluation.sensitivity import Overwriting, SensitivityProbe, Sessions
from qtool.evaluation.sqnr import energies, rounded_decibels
from qtool.kernels import thread_count
from qtool.model import Array, Model
from qtool.model.origins import stored_origins
from qtool.progress import Progress
from qtool.runtime import RunError
from qtool.runtime.litert import Program, to_real
from qtool.runtime.steps import is_ordered, run_samples
from qtool.workers import share_out

Steps = list[list[Array]]  # for each step, a value for each tensor or output

# A sample costs a run for each tensor. This many elements touched keeps the whole to a few seconds.
_WORK = 1_000_000_000
_MOST_WORK = 16 * _WORK  # about a minute, past which even the fewest samples are cut down
_WORK_OF_AN_OPERATOR = 4000
_SAMPLES = (4, 128)
_MOST_WORST = 32
_MOST_THREADS = 4  # each holds every tensor three times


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

        # The caller closes it.
        self.probe = SensitivityProbe(original.model, pair.original_index, [match.original for match in matches])
        self._probe_sessions = [Sessions(self.probe.program, pair.original_index) for _ in range(_MOST_THREADS)]
        self._float_sessions = Sessions(original, pair.original_index)
        self._quantized_sessions = Sessions(quantized, pair.quantized_index, kernels)
        running = dict(zip(pair.quantized.tensors, quantized.model.graphs[pair.quantized_index].tensors, strict=False))
        self._running = [running[match.quantized] for match in matches]

    def affordable_samples(self) -> int:
        """Decided by the graph and not by a clock, so that a report is the same from run to run."""
        work = 1 + (self._arithmetic + self._overhead) * (len(self.meters) + 20)
        return max(min(int(np.clip(_WORK // work, *_SAMPLES)), _MOST_WORK // work), 1)

    @np.errstate(all="ignore")
    def measure(self, episodes: list[Episode], progress: Progress) -> None:
        self._episodes = episodes
        for episode in episodes:
            for _, values in self._float_steps(episode):
                for meter, exact in zip(self.meters, values, strict=True):
                    meter.observe(exact)
        totals = np.zeros((len(self.meters), len(self._parts), 2))
        for done, episode in enumerate(episodes):
            progress("Tracing the error", done, len(episodes))
            totals += episode.weight * self._follow(episode)
        for meter, parts in zip(self.meters, totals, strict=True):
            meter.effect_db = _worst(parts)

    @np.errstate(all="ignore")
    def effect_of_clipping(self, meter: TensorMeter) -> float:
        """The outputs' SQNR if nothing happens but that one tensor is clipped. Ahead of a ReLU that is harmless."""
        position, totals = self.meters.index(meter), np.zeros((len(self._parts), 2))
        for episode in self._episodes:
            expected, exact = map(list, zip(*self._float_steps(episode), strict=True))
            for values in exact:
                values[position] = meter.kept(values[position])
            totals += (
                episode.weight * self._probe(episode, list(map(self._unscaled, exact)), [position], expected)[position]
            )
        return _worst(totals)

    def _follow(self, episode: Episode) -> Array:
        """The signal and noise in each part of the outputs, with each tensor's own error alone."""
        expected, exact = map(list, zip(*self._float_steps(episode), strict=True))
        result, actual = map(list, zip(*self._quantized_steps(episode, exact), strict=True))
        alone: Steps = []
        disturbed: set[int] = set()
        for wanted, got, ideal in zip(exact, actual, self._ideal_steps(episode, actual), strict=True):
            values = [meter.add(wanted[i], got[i], ideal[i], episode.weight) for i, meter in enumerate(self.meters)]
            disturbed |= {
                position for position, each in enumerate(values) if not np.array_equal(each, wanted[position])
            }
            alone.append(self._unscaled(values))

        totals = np.repeat(self._energies(expected, expected)[None], len(self.meters), axis=0)
        for position, probed in self._probe(episode, alone, sorted(disturbed), expected).items():
            # Where float kernels fail or overflow on the error, integer ones saturate: the real result stands in.
            totals[position] = probed if np.isfinite(probed).all() else self._energies(expected, result)
        return totals

    def _probe(self, episode: Episode, values: Steps, positions: list[int], expected: Steps) -> dict[int, Array]:
        """The signal and noise in each part of the outputs, with each of these tensors overwritten in turn."""
        figures = {position: np.full((len(self._parts), 2), np.inf) for position in positions}
        samples = episode.samples.holding(episode.indices)  # each tensor's run would read them again
        idle = self._probe_sessions[::-1]

        @np.errstate(all="ignore")
        def work(mine: Iterator[int]) -> None:
            sessions = idle.pop()
            for position in mine:
                runner = Overwriting(sessions.fresh(), values, [position])
                with suppress(RunError):
                    figures[position] = self._energies(expected, list(run_samples(runner, samples, episode.indices)))

        # The overhead is Python's, and threads would only take turns at it.
        share_out(work, positions, min(thread_count(), _MOST_THREADS) if self._arithmetic > self._overhead else 1)
        return figures

    def _energies(self, expected: Steps, actual: Steps) -> Array:
        read = self._postprocessing.comparable
        steps = [read(wanted, shaped_like(wanted, got)) for wanted, got in zip(expected, actual, strict=True)]
        figures = [[energies(part.of(wanted), part.of(got)) for part in self._parts] for wanted, got in steps]
        return np.asarray(np.sum(figures, axis=0))

    def _float_steps(self, episode: Episode) -> Iterator[tuple[list[Array], list[Array]]]:
        session = self._float_sessions.fresh()
        for outputs in run_samples(session, episode.samples, episode.indices):
            yield outputs, [meter.scaled(session.read(meter.match.original)) for meter in self.meters]

    def _quantized_steps(self, episode: Episode, exact: Steps) -> Iterator[tuple[list[Array], list[Array]]]:
        session = self._quantized_sessions.fresh()
        steps = run_samples(Reordered(session, self._pair), episode.samples, episode.indices)
        for outputs, wanted in zip(steps, exact, strict=True):
            values = [to_real(tensor, session.read(tensor)).astype(np.float32, copy=False) for tensor in self._running]
            for tensor, a, b in zip(self._running, wanted, values, strict=True):
                if a.size != b.size:
                    raise RunError(self._path, f"{tensor.name!r} has another shape in each model", "Check the pair.")
            yield outputs, shaped_like(wanted, values)

    def _ideal_steps(self, episode: Episode, actual: Steps) -> Iterator[list[Array]]:
        session = self._probe_sessions[0].fresh()
        runner = Overwriting(session, [self._unscaled(values) for values in actual], range(len(self.meters)))
        for _ in run_samples(runner, episode.samples, episode.indices):
            yield [
                meter.scaled(session.read(tensor))
                for meter, tensor in zip(self.meters, self.probe.computed, strict=True)
            ]

    def _unscaled(self, values: list[Array]) -> list[Array]:
        return [meter.unscaled(each) for meter, each in zip(self.meters, values, strict=True)]


def _worst(parts: Array) -> float:
    return min(rounded_decibels(signal, noise) for signal, noise in parts)
