"""Measures a quantized model against its float original."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

import qtool
from qtool import kernels
from qtool.analysis.comparison import gates
from qtool.analysis.comparison.blame import Diagnoser
from qtool.analysis.comparison.pairing import Pair, Reordered, cut_alike, pair_up, require_order
from qtool.analysis.comparison.tracing import Trace, choose_episodes
from qtool.analysis.model_file import ModelFile, ModelSource
from qtool.analysis.reports.content import Report
from qtool.data import DataOptions, SampleSet, open_data
from qtool.data.options import split_data_options
from qtool.errors import UsageError
from qtool.evaluation.goals import goals_from
from qtool.evaluation.metric import MeanOf, Metric, shaped_like
from qtool.evaluation.output_error import OutputError
from qtool.evaluation.tasks.task import TaskOptions
from qtool.evaluation.top1 import Accuracy
from qtool.model import Array
from qtool.progress import Progress, no_progress
from qtool.runtime import RUNTIMES, RunError
from qtool.runtime.litert import Program
from qtool.runtime.runtimes import Runtime
from qtool.runtime.steps import run_samples, usable_threads
from qtool.workers import side_by_side

MetricFunction = Callable[[list[Array], list[Array]], float]

_SUSPECTS = 3
# A tensor this far behind the worst adds under 1% to the noise.
_SUSPECT_MARGIN_DB = 20


def compare(
    float_model: ModelSource,
    quantized_model: ModelSource,
    data: Any,
    metric: MetricFunction | None = None,
    *,
    labels: Any = None,
    task: str | None = None,
    logits: Any = None,
    ignore_output: Any = None,
    goal: Mapping[str, float] | None = None,
    runtime: str = "litert",
    min_sqnr: float | None = None,
    max_top1_drop: float | None = None,
    max_bytes: int | None = None,
    min_metric: float | None = None,
    baseline: str | os.PathLike[str] | Report | None = None,
    baseline_tolerance: float = 0.5,
    tensor_samples: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    **data_options: Any,
) -> Report:
    """Returns the report that `qtool compare --json` prints. A failed gate sets its `ok` to False.

    `metric` is given the float and the quantized outputs of each sample, as two lists, and its results are averaged.
    The other options are the flags of the command, the DATA flags included.
    """
    device = RUNTIMES[runtime]
    limits = gates.Limits(min_sqnr, max_top1_drop, max_bytes, min_metric, baseline_tolerance)
    if max_top1_drop is not None and labels is None:
        raise UsageError("--max-top1-drop needs --labels. Without labels, gate on --min-sqnr.")
    if min_metric is not None and metric is None:
        raise UsageError("min_metric needs a metric function.")
    if tensor_samples is not None and tensor_samples < 0:
        raise UsageError(f"--tensor-samples must be 0 or more, not {tensor_samples}.")
    if threads is not None and threads < 1:
        raise UsageError(f"--threads must be 1 or more, not {threads}.")
    options, _ = split_data_options(data_options, allowed=())
    earlier = None if baseline is None else gates.read_baseline(baseline)

    with ExitStack() as stack:
        original, quantized = ModelFile.open(float_model, stack), ModelFile.open(quantized_model, stack)
        stack.enter_context(kernels.limit_threads(usable_threads(original.model, threads)))
        comparison = _Comparison(original, quantized, device, stack, progress or no_progress)
        given = TaskOptions.from_options({"task": task, "logits": logits, "ignore_output": ignore_output})
        task_options = given.resolved(comparison.original.model)
        goals = goals_from(goal or {}, None, task_options)
        findings = comparison.run(
            open_data(comparison.original.model, data, options), labels, metric, task_options, tensor_samples
        )
        report = {
            "schema": "compare",
            "version": 1,
            "ok": True,
            "qtool": qtool.__version__,
            "models": {"float": original.identity(), "quantized": quantized.identity()},
            "settings": {"runtime": runtime, **vars(limits), "tensor_samples": tensor_samples, **_plain(options)},
            **findings,
        }
    report["gates"] = gates.judge(report, limits, goals, earlier)
    report["ok"] = all(gate["ok"] for gate in report["gates"])
    report["warnings"] = comparison.warnings + (gates.baseline_warnings(report, earlier) if earlier else [])
    return report


def _plain(options: DataOptions) -> Report:
    """As JSON would give them back, whatever sequences the caller used."""
    shapes = {name: np.asarray(shape).tolist() for name, shape in options.input_shapes.items()}
    return {name: np.asarray(value).tolist() for name, value in options._asdict().items()} | {"input_shapes": shapes}


class _Comparison:
    def __init__(
        self, original: ModelFile, quantized: ModelFile, runtime: Runtime, stack: ExitStack, progress: Progress
    ) -> None:
        require_order(original.model, quantized.model)
        self._runtime, self._stack, self._progress, self._model = runtime, stack, progress, quantized.model
        cut = cut_alike(original.model, quantized.model)
        self.original = stack.enter_context(Program(cut, original.file if cut is original.model else None))
        self._traced = quantized.program(stack)
        self._run = self._traced if runtime.is_litert else Program(quantized.model)
        self._is_simulated = self._run.model is not quantized.model
        self._tensors: list[Report] = []
        self._suspects: list[Report] = []
        self.warnings: list[str] = []
        if self._is_simulated:
            self.warnings.append(
                f"LiteRT has no kernels for the scheme of {quantized.model.path}, so it is simulated in float. "
                "The device's codes may differ slightly."
            )

    def run(
        self,
        sets: list[SampleSet],
        labels: Any,
        metric: MetricFunction | None,
        task_options: TaskOptions,
        tensor_samples: int | None,
    ) -> Report:
        """Labels are those of the first signature that has data."""
        groups = {s.graph_index: [t for t in sets if t.graph_index == s.graph_index] for s in sets}
        pairs = [pair_up(self.original.model, self._model, index) for index in groups]
        accuracy = None if labels is None else Accuracy(pairs[0].original, groups[pairs[0].original_index], labels)
        task, mean = task_options.start(pairs[0].original), MeanOf(metric) if metric else None
        outputs, data, traces = [], [], []
        for pair, group in zip(pairs, groups.values(), strict=True):
            errors, is_first = OutputError(pair.original, task_options.reading(pair.original)), pair is pairs[0]
            metrics: list[Metric | None] = [errors, mean, accuracy, task] if is_first else [errors, mean]
            self._measure(pair, group, list(filter(None, metrics)), accuracy.truth if accuracy and is_first else ())
            outputs += [{"signature": pair.signature, **output} for output in errors.result()["outputs"]]
            data += [{"signature": pair.signature, "samples": len(s), "sha256": s.digest()} for s in group]
            if tensor_samples != 0 and (trace := self._trace(pair, group, errors, tensor_samples)):
                traces.append(trace)
        self.warnings += [warning for samples in sets for warning in samples.warnings]
        self.warnings += accuracy.warnings() if accuracy else []
        model = self.original.model
        for signature in model.signatures:
            if model.graphs.index(signature.graph) not in groups:
                self.warnings.append(f"The signature {signature.key!r} has no data, so it is not compared.")
        return {
            "data": data,
            "labels_sha256": accuracy.digest() if accuracy else None,
            "samples": sum(map(len, sets)),
            "simulated": self._is_simulated,
            "sqnr_db": min(entry["sqnr_db"] for output in outputs for entry in (output, *output["parts"])),
            "outputs": outputs,
            "accuracy": accuracy.result() if accuracy else None,
            "metric": mean.result()["metric"] if mean else None,
            "task": task.report() if task else None,
            "traces": traces,
            "tensors": self._tensors,
            "blame": self._most_to_blame(),
        }

    def _measure(self, pair: Pair, sets: list[SampleSet], metrics: list[Metric], truths: Iterable[Any]) -> None:
        labels = iter(truths)
        for samples in sets:
            wanted = run_samples(self.original.session(pair.original_index), samples)
            got = run_samples(Reordered(self._runtime.open(self._run, pair.quantized_index), pair), samples)
            for index, (expected, actual) in enumerate(side_by_side([wanted, got], kernels.thread_count())):
                self._progress("Running both models", index, len(samples))
                truth = next(labels, None)
                for metric in metrics:
                    metric.update(expected, shaped_like(expected, actual), truth)

    def _trace(self, pair: Pair, sets: list[SampleSet], outputs: OutputError, count: int | None) -> Report | None:
        trace = Trace(pair, self.original, self._traced, self._model, self._runtime.kernels)
        self._stack.enter_context(trace.probe)
        episodes = choose_episodes(sets, outputs.worst_samples(), count or trace.affordable_samples())
        try:
            trace.measure(episodes, self._progress)
        except RunError as error:  # the outputs and the gates stand without it
            self.warnings.append(f"The error could not be traced through the tensors: {error.cause}.")
            return None
        diagnoser = Diagnoser(trace)
        suspects = sorted(diagnoser.suspects(), key=lambda meter: meter.effect_db)[:_SUSPECTS]
        first = len(self._tensors)
        self._tensors += [{"signature": pair.signature, **meter.report()} for meter in trace.meters]
        for meter in suspects:
            index = first + trace.meters.index(meter)
            identity = {key: self._tensors[index][key] for key in ("signature", "name", "operator", "effect_db")}
            self._suspects.append(
                identity | {"tensor": index} | diagnoser.diagnose(meter)._asdict() | meter.distributions()
            )
        return {
            "signature": pair.signature,
            "matching": trace.matching,
            "kernels": self._runtime.kernels if self._traced.model is self._model else "simulated",
            "samples": sum(len(episode.indices) for episode in episodes),
        }

    def _most_to_blame(self) -> list[Report]:
        ranked = sorted(self._suspects, key=lambda suspect: suspect["effect_db"])[:_SUSPECTS]
        return [suspect for suspect in ranked if suspect["effect_db"] < ranked[0]["effect_db"] + _SUSPECT_MARGIN_DB]
