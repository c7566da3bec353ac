"""Measures candidates against the float model, on samples whose float outputs it keeps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qtool.errors import GateError
from qtool.evaluation.corrections import correction_shares
from qtool.evaluation.evidence import unmeasured_outputs, unmeasured_signatures
from qtool.evaluation.goals import SQNR, Goal, goal_figures
from qtool.evaluation.metric import Metric, Outputs
from qtool.evaluation.output_error import OutputError, PartError
from qtool.evaluation.parts import MOST_QUANTITIES
from qtool.evaluation.saliency import OutputSaliency, Rows, SalientError
from qtool.evaluation.sqnr import BEST_DB
from qtool.evaluation.tasks import start_task
from qtool.evaluation.tasks.guessing import RECOGNIZING_SAMPLES, needs_many_samples, recognize_task, suggest_flags
from qtool.evaluation.tasks.task import Task, TaskOptions
from qtool.model import Array, Model
from qtool.model.split_outputs import wholes
from qtool.runtime.litert import Program
from qtool.runtime.subsets import (
    OutputsBySample,
    SampleId,
    Subset,
    at_most,
    everything,
    lacking_from,
    outputs_of,
    run_subsets,
    sample_ids,
)
from qtool.targets.float16_arithmetic import arithmetic_of, simulated_in_float16
from qtool.targets.target import Target
from qtool.transforms.cut import before_opaque_operators
from qtool.workers import map_in_order

if TYPE_CHECKING:
    from qtool.evaluation.tasks.truth import Labels

# Any change to the scales moves a score by about this much, so a smaller loss is no evidence.
_SAME_DB = 0.2
_SMALL_GAIN_DB = 1.0  # one value that clips on other data can cost more
# A sound technique is dropped by chance about once in 15 times that it seems to lose.
_STANDARD_ERRORS = 1.5
_CONFIRMING_SAMPLES = 4  # of each signature
_VALUES_WORTH_A_THREAD = 1 << 18  # in a sample's outputs; with fewer, a metric's time is mostly Python


class Score(NamedTuple):
    errors: list[PartError]  # of each output, and of each part of one
    salient: list[PartError]  # of the rows that decide the result, where few do
    noise: Array  # of each sample, relative to the signal
    task: Task | None
    outputs: OutputsBySample | None = None  # that were scored

    @property
    def sqnr(self) -> float:
        return min((error.sqnr for error in self.errors), default=BEST_DB)

    @property
    def objective(self) -> float:
        """What techniques and searches raise: the SQNR, or that of the rows that matter if it is lower."""
        return min([self.sqnr, *(error.sqnr for error in self.salient)])

    @property
    def figures(self) -> dict[str, float]:
        return goal_figures(self.task, self.sqnr)

    def is_worse_than(self, other: Score) -> bool:
        """In its worst output, and in all of them together, so that the others are not given up for that one.

        A classifier's error comes from a few doubtful samples, so a lower total must also hold sample by sample.
        """
        if self.objective >= other.objective - _SAME_DB or self.noise.sum() < other.noise.sum():
            return False
        return self._least_loss_db(other) > 0

    def hardly_beats(self, other: Score) -> bool:
        """Whether its gain is small, in the worst output and beyond doubt sample by sample."""
        return self.objective < other.objective + _SMALL_GAIN_DB and self._least_loss_db(other) > -_SMALL_GAIN_DB

    def _least_loss_db(self, other: Score) -> float:
        """The mean over the samples, less its doubt."""
        floor = 1e-3 * min(self.noise.mean(), other.noise.mean()) + 1e-30
        losses = 10 * np.log10((np.minimum(self.noise, 1e30) + floor) / (np.minimum(other.noise, 1e30) + floor))
        return float(losses.mean() - _STANDARD_ERRORS * losses.std() / math.sqrt(len(losses)))


class Criteria(NamedTuple):
    """How every candidate is run and judged."""

    target: Target
    task: TaskOptions
    threads: int
    labels: Labels | None = None


class Evaluator:
    def __init__(
        self,
        reference: Model,
        subsets: Sequence[Subset],
        criteria: Criteria,
        known: OutputsBySample | None = None,
        file: Path | None = None,
        unjudged: Sequence[Subset] = (),
    ) -> None:
        """`known` holds float outputs that need not be computed again. `file` holds `reference`, if given.

        The `unjudged` samples run on the float model alone, and only for a task that learns from them.
        """
        self.reference, self.samples = reference, sample_ids(subsets)
        self._subsets, self._criteria = subsets, criteria
        if known is None or not all(sample in known for sample in self.samples):
            known = outputs_of(reference, subsets, criteria.threads, file)
        self._expected = known
        self._row_weights: dict[SampleId, Rows] = {}
        self._graphs = before_opaque_operators(reference).graphs
        self._rows: dict[int, list[int]] = {}  # of each graph's samples
        for row, (samples, _) in enumerate(self.samples):
            self._rows.setdefault(samples.graph_index, []).append(row)
        self._criteria = criteria._replace(task=self._recognized(criteria.task, file))
        self._criteria = criteria._replace(task=self._with_float_records(self._criteria.task, unjudged, file))

    def _recognized(self, options: TaskOptions, file: Path | None) -> TaskOptions:
        """Where it matters, from the same samples as `compare` takes."""
        first, outputs = self._subsets[0].samples, self._expected
        graph, some = self._graphs[first.graph_index], at_most(self._subsets[:1], RECOGNIZING_SAMPLES)
        spread = at_most(everything([first]), RECOGNIZING_SAMPLES)
        if needs_many_samples(options, graph):
            some = spread
            if not all(sample in outputs for sample in sample_ids(some)):
                outputs = outputs_of(self.reference, some, self._criteria.threads, file)
        if not options.is_settled and options.name in (None, "regress"):
            options = options._replace(corrections=correction_shares(self.reference, spread))
        found = recognize_task(options.for_data(first), graph, [outputs[sample] for sample in sample_ids(some)])
        return options._replace(name=found.name, is_settled=True)

    def _with_float_records(self, options: TaskOptions, unjudged: Sequence[Subset], file: Path | None) -> TaskOptions:
        """The judged samples are too few to show how many of a classifier's decisions are close."""
        first = self._subsets[0].samples
        task = None if options.float_records else start_task(options.for_data(first), self._graphs[first.graph_index])

        def outputs() -> Iterator[Outputs]:
            own = [subset for subset in unjudged if subset.samples.graph_index == first.graph_index]
            known = dict(self._expected)
            if missing := lacking_from(known, own):
                known |= outputs_of(self.reference, missing, self._criteria.threads, file)
            sets = dict.fromkeys([first, *(subset.samples for subset in own)])
            found = ((each, at) for each in sets for at in range(len(each)) if (each, at) in known)
            yield from (each.without_padding(at, known[each, at])[0] for each, at in found)

        return options._replace(float_records=task.records_for_loss(outputs())) if task else options

    @cached_property
    def saliencies(self) -> dict[int, OutputSaliency]:
        """For each graph of which a few rows decide the result."""
        options, found = self._criteria.task, {}
        for index in self._rows:
            graph, is_declared = self._graphs[index], bool(options.name or options.logits)
            found[index] = OutputSaliency(graph, options.postprocessing(graph), self._outputs_of(index), is_declared)
        return {index: saliency for index, saliency in found.items() if saliency.outputs}

    @property
    def has_rare_responses(self) -> bool:
        """A detector that sorts its boxes has them too, though its rows do not show where."""
        return self._criteria.task.name == "detect" or any(each.has_rare_responses for each in self.saliencies.values())

    def row_weights(self, subsets: Sequence[Subset]) -> list[Rows]:
        """Of any samples of a graph that has a focus. They are kept, since every fit asks for them."""
        saliencies, known = self.saliencies, self._row_weights

        def keep(_: object, sample: SampleId, outputs: Outputs) -> None:
            known[sample] = saliencies[sample[0].graph_index].weights(outputs)

        with Program(before_opaque_operators(self.reference)) as program:
            run_subsets(lacking_from(known, subsets), program.session, keep, self._criteria.threads)
        return [known[sample] for sample in sample_ids(subsets)]

    @cached_property
    def small_columns(self) -> list[tuple[int, int]]:
        """The graph and the position of each output that has columns in unlike units."""
        found = []
        for index in self._rows:
            metric = OutputError(self._graphs[index], self._criteria.task.postprocessing(self._graphs[index]))
            for outputs in self._outputs_of(index) if metric.has_columns else ():
                metric.update(outputs, outputs)
            found += [(index, error.part.output) for error in metric.errors if error.part.column is not None]
            if self._criteria.task.name == "regress":  # among so many, only that task tells them apart
                ports = enumerate(self._graphs[index].outputs)
                found += [(index, at) for at, tensor in ports if tensor.size > MOST_QUANTITIES]
        return list(dict.fromkeys(found))

    def score_logits(self) -> Sequence[int]:
        """See `Task.score_logits`."""
        first = self.samples[0]
        task = start_task(self._criteria.task.for_data(first[0]), self._graphs[first[0].graph_index])
        return task.score_logits(self._expected[first]) if task else ()

    def float_outputs(self) -> OutputsBySample:
        return {sample: self._expected[sample] for sample in self.samples}

    def suggestions(self) -> list[str]:
        """Warnings that name the task flags which the float model's outputs call for."""
        index = next(iter(self._rows))
        return suggest_flags(self._graphs[index], self._criteria.task, self._outputs_of(index))

    def require_evidence(self, goals: Sequence[Goal], data: Sequence[Subset]) -> None:
        """Refuses goals that a dead model could meet. What these samples lack is looked for in all the data."""
        if goals and self._gaps(goals) and (gaps := self.on(data)._gaps(goals)):
            raise GateError(f"{goals[0]} cannot be shown on this data. {gaps[0]}")

    def _gaps(self, goals: Sequence[Goal]) -> list[str]:
        exact = self.score_outputs(self._expected)
        doubt = exact.task.doubt() if exact.task and any(goal.name != SQNR for goal in goals) else None
        signatures = unmeasured_signatures(self.reference, self._rows, self._criteria.task)
        return [*signatures, *unmeasured_outputs(exact.errors, exact.task), *filter(None, [doubt])]

    def on(self, subsets: Sequence[Subset]) -> Evaluator:
        """An evaluator for other samples."""
        return Evaluator(self.reference, subsets, self._criteria, self._expected)

    def with_logits(self, logits: tuple[str, ...]) -> Evaluator:
        criteria = self._criteria._replace(task=self._criteria.task._replace(logits=logits))
        return Evaluator(self.reference, self._subsets, criteria, self._expected)

    def thinned(self, count: int) -> Evaluator:
        """An evaluator for at most so many of these samples."""
        return self.on(at_most(self._subsets, count))

    def against(self, outputs: OutputsBySample) -> Evaluator:
        """An evaluator that takes these outputs for the float model's."""
        return Evaluator(self.reference, self._subsets, self._criteria._replace(labels=None), outputs)

    def score(
        self, model: Model, path: Path | None = None, earlier: Score | None = None, threads: int | None = None
    ) -> Score:
        """`path` names a file that already holds the model.

        `earlier` is a score of the same model. Its outputs stand if a few of them come out again, bit for bit.
        """
        threads = threads or self._criteria.threads
        if self._criteria.target.needs_simulation(model):
            from qtool.runtime.simulate import simulated

            model, path = simulated(model), None
        elif self._criteria.target.costs and arithmetic_of(model) == "float16":
            model, path = simulated_in_float16(model), None
        if earlier and (known := earlier.outputs) and all(sample in known for sample in self.samples):
            few = at_most(self._subsets, _CONFIRMING_SAMPLES)
            again = self.joined(model, outputs_of(model, few, threads, path))
            if all(all(map(np.array_equal, outputs, known[sample])) for sample, outputs in again.items()):
                return earlier if len(known) == len(self.samples) else self.score_outputs(known)
        return self.score_on_cpu(model, path, threads)

    def score_on_cpu(self, model: Model, path: Path | None, threads: int | None = None) -> Score:
        """As LiteRT computes this model, whatever the target."""
        outputs = outputs_of(model, self._subsets, threads or self._criteria.threads, path)
        return self.score_outputs(self.joined(model, outputs))

    def score_inputs(self, model: Model) -> Score:
        """Of the float model, on inputs that are rounded as those of this quantized one are."""
        from qtool.runtime.simulate import simulated

        twin = self.reference.copy()
        ports = ([port for graph in each.entry_graphs() for port in graph.inputs] for each in (twin, model))
        for port, rounded in zip(*ports, strict=True):
            if port.dtype == "float32" and rounded.quantization:
                port.dtype, port.quantization = rounded.dtype, rounded.quantization
        return self.score(simulated(twin))

    def joined(self, model: Model, outputs: OutputsBySample) -> OutputsBySample:
        """The outputs of `model`, with the parts of one that was split put together again."""
        graphs = before_opaque_operators(model).graphs
        ports = {index: wholes(graphs[index].outputs, self._graphs[index].outputs) for index in self._rows}
        return {at: [port.of(values) for port in ports[at[0].graph_index]] for at, values in outputs.items()}

    def exact(self) -> Score:
        """Of the float model itself."""
        return self.score_outputs(self._expected)

    def score_outputs(self, actual: OutputsBySample) -> Score:
        """The task is measured on the first signature that has samples."""
        options, first = self._criteria.task, self.samples[0][0]
        task = start_task(options.for_data(first), self._graphs[first.graph_index])
        score = Score([], [], np.zeros(len(self.samples)), task, actual)
        for index, rows in self._rows.items():
            graph, saliency = self._graphs[index], self.saliencies.get(index)
            plain, salient = (
                OutputError(graph, options.postprocessing(graph), columns=bool(self.small_columns)),
                SalientError(graph, saliency) if saliency else None,
            )
            metrics: list[Metric | None] = [plain, salient, score.task if index == first.graph_index else None]
            self._update(list(filter(None, metrics)), [self.samples[row] for row in rows], actual)
            errors = [error for error in plain.errors if any(error.signals) or error.part.is_whole]
            weighted = [error for error in salient.errors if any(error.signals)] if salient else []
            score.errors.extend(errors)
            score.salient.extend(weighted)
            if task and index != first.graph_index:
                task.other_errors += errors
            for error in errors + weighted:
                with np.errstate(all="ignore"):
                    score.noise[rows] += np.nan_to_num(np.divide(error.noises, sum(error.signals)), nan=0)
        return score

    def _update(self, metrics: Sequence[Metric], samples: Sequence[SampleId], actual: OutputsBySample) -> None:
        """Where the outputs are as large as a detector's, the metrics work side by side."""
        labels, values = self._criteria.labels, sum(output.size for output in actual[samples[0]])

        def update(metric: Metric) -> None:
            for sample in samples:
                reference, got = self._expected[sample], actual[sample]
                if not isinstance(metric, SalientError):  # whose weights go by the whole outputs
                    reference, got = sample[0].without_padding(sample[1], reference, got)
                metric.update(reference, got, labels and labels.of(*sample))

        map_in_order(update, metrics, self._criteria.threads if values > _VALUES_WORTH_A_THREAD else 1)

    def _outputs_of(self, graph_index: int) -> list[Outputs]:
        return [self._expected[self.samples[row]] for row in self._rows[graph_index]]
