"""Measures a quantized model against its float original."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qtool import kernels
from qtool.analysis.comparison import gates, language
from qtool.analysis.comparison.blame import Diagnoser
from qtool.analysis.comparison.changes import Changes
from qtool.analysis.comparison.pairing import (
    Pair,
    Reordered,
    before_post_processor,
    cut_alike,
    lost_outputs,
    pair_up,
    require_order,
)
from qtool.analysis.comparison.runnable import without_misread_weights, without_tensor_lists
from qtool.analysis.comparison.tracing import Trace, choose_episodes
from qtool.analysis.model_file import ModelFile, ModelSource
from qtool.api.onnx import conversion_diagnostics, converted
from qtool.api.task_bundle.compare import also_for_bundles
from qtool.arguments import checked
from qtool.data import DataOptions, SampleSet, open_data
from qtool.data.class_names import class_names
from qtool.data.options import split_data_options
from qtool.errors import UsageError
from qtool.evaluation.corrections import correction_shares
from qtool.evaluation.evidence import unmeasured_outputs, unmeasured_signatures
from qtool.evaluation.goals import goals_from
from qtool.evaluation.latency import Latency, Timed, measure_latency, slowness
from qtool.evaluation.metric import MeanOf, Outputs, shaped_like
from qtool.evaluation.output_error import OutputError, PartError
from qtool.evaluation.tasks import start_task
from qtool.evaluation.tasks.classify import Classify
from qtool.evaluation.tasks.detectors import post_processor
from qtool.evaluation.tasks.guessing import RECOGNIZING_SAMPLES, recognize_task, resolve_task, suggest_flags
from qtool.evaluation.tasks.task import Task, TaskOptions
from qtool.model import Array, Model
from qtool.model.names import ShortNames
from qtool.progress import Progress, checked_progress
from qtool.reports.advice import Form, possible_targets
from qtool.reports.diagnostics import coded, without_data_paths
from qtool.reports.results.compare import CompareReport, DataSet, Findings, Suspect, TensorError, TraceReport
from qtool.reports.verdict import Evidence, judge, picks_rows
from qtool.runtime import RUNTIMES, RunError, runtimes
from qtool.runtime.litert import Program
from qtool.runtime.probe import with_true_shapes
from qtool.runtime.runtimes import LITERT, Runtime
from qtool.runtime.steps import Runner, run_samples, usable_threads
from qtool.runtime.subsets import at_most, everything, outputs_from, sample_ids
from qtool.targets import file_rules, target_for
from qtool.targets.float16_arithmetic import arithmetic_of
from qtool.workers import one_ahead, side_by_side

MetricFunction = Callable[[list[Array], list[Array]], float]

_SUSPECTS = 3
# A tensor this far behind the worst adds under 1% to the noise.
_SUSPECT_MARGIN_DB = 20


@checked(DataOptions)
@also_for_bundles
def compare(
    float_model: ModelSource,
    quantized_model: ModelSource,
    data: Any,
    metric: MetricFunction | None = None,
    *,
    labels: Any = None,
    tokenizer: str | os.PathLike[str] | None = None,
    task: str | None = None,
    logits: str | int | Sequence[Any] | None = None,
    ignore_output: str | int | Sequence[Any] | None = None,
    goal: Mapping[str, float] | None = None,
    runtime: str = "litert",
    runner: str | None = None,
    converter: str | os.PathLike[str] | None = None,
    cpu: str | None = None,
    min_sqnr: float | None = None,
    max_top1_drop: float | None = None,
    max_bytes: float | None = None,
    max_latency: float | None = None,
    min_metric: float | None = None,
    baseline: str | os.PathLike[str] | CompareReport | None = None,
    baseline_tolerance: float = 0.5,
    tensor_samples: int | None = None,
    pictures: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    **data_options: Any,
) -> CompareReport:
    """Returns the report that `qtool compare --json` prints. A failed gate sets its `ok` to False.

    `metric` is given the float and the quantized outputs of each sample, as two lists, and its results are averaged.
    `pictures` adds images of both answers to the samples that changed most, as the HTML page shows them.
    The other options are the flags of the command, the DATA flags included.
    """
    if runner is not None and RUNTIMES[runtime] is not LITERT:
        raise UsageError("--runner and --runtime each say what runs the quantized model. Give one of them.")
    device = RUNTIMES[runtime] if runner is None else runtimes.runner(runner)
    limits = gates.Limits(min_sqnr, max_top1_drop, max_bytes, min_metric, baseline_tolerance, max_latency)
    if max_top1_drop is not None and labels is None:
        raise UsageError("--max-top1-drop needs --labels. Without labels, gate on --min-sqnr.")
    if min_metric is not None and metric is None:
        raise UsageError("min_metric needs a metric function.")
    if tensor_samples is not None and tensor_samples < 0:
        raise UsageError(f"--tensor-samples must be 0 or more, not {tensor_samples}.")
    if threads is not None and threads < 1:
        raise UsageError(f"--threads must be 1 or more, not {threads}.")
    float_model, data_options = converted(float_model, data_options | {"converter": converter})
    options, _ = split_data_options(data_options | {"tokenizer": tokenizer}, allowed=())
    earlier = None if baseline is None else gates.read_baseline(baseline)
    if language.is_for_text(models := (float_model, quantized_model), data, tokenizer):
        others = {"task": task not in (None, "language"), "labels": labels is not None}
        others |= {"runner": runner is not None, "runtime": device is not LITERT, "cpu": cpu is not None}
        language.refuse_for_text(**others, metric=metric, logits=logits, ignore_output=ignore_output)
        goals = goals_from(goal or {}, None, TaskOptions("language"))
        with kernels.limit_threads(threads):
            measured = language.measure_on_text(models, data, tokenizer, options.samples, checked_progress(progress))
        return gates.judged_report(measured, device.name, limits, goals, earlier)

    with ExitStack() as stack:
        opened = ModelFile.open(float_model, stack), ModelFile.open(quantized_model, stack)
        original, quantized = (each._replace(model=with_true_shapes(each.model)) for each in opened)
        stack.enter_context(kernels.limit_threads(usable_threads(original.model, threads)))
        comparison = _Comparison(original, quantized, device, cpu, stack, checked_progress(progress))
        if max_latency is not None and not comparison.can_time:
            raise UsageError(
                "--max-latency times both models on LiteRT, so it needs --runtime litert and no simulation."
            )
        if not task and earlier and (earlier_task := earlier.get("task")):
            task = earlier_task["name"]
        given = TaskOptions.from_options({"task": task, "logits": logits, "ignore_output": ignore_output})
        task_options = resolve_task(given, comparison.whole.original.model, goal or (), has_labels=labels is not None)
        if max_top1_drop is not None and task_options.name != "classify":
            raise UsageError(f"--max-top1-drop is for classifiers. Gate --task {task_options.name} with --goal.")
        goals = goals_from(goal or {}, None, task_options)
        sets = open_data(comparison.whole.original.model, data, options)
        if earlier and options.samples:
            sets = _as_in_baseline(sets, earlier)
        findings = comparison.run(sets, labels, metric, task_options, tensor_samples, pictures)
        settings = {"tensor_samples": tensor_samples, **_plain(options)}
        settings |= {"logits": list(task_options.logits), "ignore_output": list(task_options.ignore_output)}
        diagnostics = without_data_paths(comparison.diagnostics, data, labels)
        files = original.identity(), quantized.identity()
        if conversion := original.model.conversion:  # the report names the ONNX file
            files[0]["bytes"] = conversion.size
        if files[0]["sha256"] == files[1]["sha256"] and device is LITERT and not isinstance(float_model, Model):
            diagnostics += coded("weak-evidence", "Both models are the same file. Give the float model first.")
        measured = gates.Measurement(
            *files, settings, findings, diagnostics, comparison.task, comparison.gaps, comparison.lost_outputs
        )
    return gates.judged_report(measured, device.name, limits, goals, earlier)


def _as_in_baseline(sets: list[SampleSet], baseline: CompareReport) -> list[SampleSet]:
    """In baselines of release 0.1, --samples took the first samples. Figures compare only on the same ones."""
    digests = {entry["sha256"] for entry in baseline["data"]}
    return [s if s.digest() in digests or (first := s.leading()).digest() not in digests else first for s in sets]


def _plain(options: DataOptions) -> dict[str, object]:
    """As JSON would give them back, whatever sequences the caller used."""
    shapes = {name: np.asarray(shape).tolist() for name, shape in options.input_shapes.items()}
    values = {name: np.asarray(value).tolist() for name, value in options._asdict().items() if name != "tokenizer"}
    return values | {"input_shapes": shapes}


class _Programs(NamedTuple):
    original: Program
    model: Model  # the quantized one
    traced: Program  # on LiteRT, where it may be a simulation
    run: Program  # for the runtime that was asked for
    file: Path  # of the quantized one


class _Comparison:
    def __init__(
        self,
        original: ModelFile,
        quantized: ModelFile,
        runtime: Runtime,
        cpu: str | None,
        stack: ExitStack,
        progress: Progress,
    ) -> None:
        require_order(original.model, quantized.model)
        self._runtime, self._stack, self._progress = runtime, stack, progress
        reference, misread = without_misread_weights(original.model)
        self.diagnostics = coded("runtime", *misread) + conversion_diagnostics(original.model)
        cut = cut_alike(without_tensor_lists(reference, quantized.model), quantized.model)
        self.lost_outputs = lost_outputs(original.model, cut)
        if self.lost_outputs:
            self.diagnostics += coded(
                "interface",
                f"{quantized.model.path} lacks the float model's output {', '.join(self.lost_outputs)}, as after "
                "--cut-at. The figures are only of the tensors that it returns.",
            )
        # The task is measured on the whole models, and SQNR on as much of them as it makes sense for.
        self._original_file = original.file if cut is original.model else None
        self.whole = self._bodies = self._programs(cut, self._original_file, quantized)
        if post_processor(cut.graphs[0]) and post_processor(quantized.model.graphs[0]):
            body = ModelFile.open(before_post_processor(quantized.model), stack)
            self._bodies = self._programs(before_post_processor(cut), None, body)
        self.is_simulated = self.whole.run.model is not quantized.model
        self._targets = possible_targets(quantized.model, runtime)
        if runtime.session:  # the trace runs on LiteRT, so it would show nothing of these
            faults = file_rules.container_findings(quantized.model, self._targets[0])
            self.diagnostics += coded("runtime", *(f"{f.message} {f.remedy}" for f in faults if f.rule != "format"))
        self._names = ShortNames(original.model)
        self._form = Form.of_file(quantized.model, self._targets)
        in_float16 = arithmetic_of(quantized.model) == "float16"
        self.can_time = runtime is LITERT and (in_float16 or not self.is_simulated)
        self._timed_target = (target_for(None, "tflite") if self.can_time else self._targets[0]).for_cpu(cpu, None)
        self._tensors: list[TensorError] = []
        self._suspects: list[Suspect] = []
        self.gaps: list[str] = []  # in the evidence
        self.task: Task | None = None
        if self.is_simulated and in_float16:
            self.diagnostics += coded(
                "simulated",
                f"{quantized.model.path} computes in float16 on Arm cores that can, so that is simulated. "
                "A --runner on such a core measures it.",
            )
        elif self.is_simulated:
            self.diagnostics += coded(
                "simulated",
                f"LiteRT has no kernels for the scheme of {quantized.model.path}, so it is simulated in float. "
                "The device's codes may differ slightly.",
            )

    def _programs(self, original: Model, file: Path | None, quantized: ModelFile) -> _Programs:
        traced = quantized.program(self._stack)
        run = traced if self._runtime.is_litert else Program(quantized.model)
        reference = self._stack.enter_context(Program(original, file))
        return _Programs(reference, quantized.model, traced, run, quantized.file)

    def run(
        self,
        sets: list[SampleSet],
        labels: Any,
        metric: MetricFunction | None,
        options: TaskOptions,
        tensor_samples: int | None,
        pictures: bool,
    ) -> Findings:
        """The task and the labels are those of the first signature that has data."""
        model = self.whole.original.model
        if not (sets := [s for s in sets if not options.ignores(model.graphs[s.graph_index])]):
            raise UsageError("--ignore-output leaves no output to measure on this data. Name fewer.")
        first = sets[0].graph_index
        if options.name in (None, "regress"):
            shares = correction_shares(model, at_most(everything(sets[:1]), RECOGNIZING_SAMPLES))
            options = options._replace(corrections=shares)
        options = options if options.name else self._recognize(options, sets[0])
        groups = {s.graph_index: [t for t in sets if t.graph_index == s.graph_index] for s in sets}
        pairs = [pair_up(self._bodies.original.model, self._bodies.model, index) for index in groups]
        task = self.task = start_task(options.for_data(sets[0]), model.graphs[first])
        mean = MeanOf(metric) if metric else None
        all_errors: list[PartError] = []
        truths = task.read_labels(labels, model, groups[first]) if task and labels is not None else None
        changes, outputs, traces = Changes(task), [], []
        data: list[DataSet] = []
        for pair, group in zip(pairs, groups.values(), strict=True):
            errors = OutputError(pair.original, options.postprocessing(pair.original))
            for samples, index, reference, actual in self._measure(pair, group, errors):
                if mean:
                    mean.update(reference, actual)
                if pair is pairs[0]:
                    reference, actual = samples.without_padding(index, reference, actual)
                    if task:
                        task.update(reference, actual, truths and truths.of(samples, index))
                    changes.add(samples, index, reference, actual, errors.last_noise())
            outputs += [output | {"signature": pair.signature} for output in errors.result()["outputs"]]
            all_errors += errors.errors
            if task and pair is not pairs[0]:
                task.other_errors += errors.errors
            data += [{"signature": pair.signature, "samples": len(s), "sha256": s.digest()} for s in group]
            if tensor_samples != 0 and (trace := self._trace(pair, group, errors, options, tensor_samples)):
                traces.append(trace)
        self.diagnostics += coded("data", *(warning for samples in sets for warning in samples.warnings))
        self.diagnostics += coded("column-order", *(samples.column_order for samples in sets), severity="note")
        self.diagnostics += coded("data", *(truths.warnings if truths else ()))
        self.diagnostics += coded("weak-evidence", *(task.warnings() if task else ()))
        without_data = list(unmeasured_signatures(model, groups, options))
        self.gaps += [*without_data, *unmeasured_outputs(all_errors, task)]
        if self.whole is not self._bodies and task and task.is_broken():
            self.gaps.append(
                "Most detections are lost. SQNR is taken ahead of the post-processor, and may not show it."
            )
        self.diagnostics += coded("not-measured", *self.gaps)
        self.diagnostics += coded("weak-evidence", task.doubt() if task and truths else None)
        for part in (part for output in outputs for part in output["parts"]):
            part["short_name"] = self._names.of_name(part["name"])
        if task and not task.has_classes:
            outputs = [output | {"top1_agreement": None} for output in outputs]
        paths = [path for samples in sets for path in samples.paths]
        classes = class_names(model, labels, paths, task.class_count) if task and pictures else []
        has_raw_logits = any(each["code"] == "task-flags" for each in self.diagnostics)
        is_picking = picks_rows(model, all_errors)
        return {
            "verdict": judge(Evidence(task, all_errors, has_raw_logits, is_picking, bool(without_data))),
            "data": data,
            "labels_sha256": truths.digest if truths else None,
            "samples": sum(map(len, sets)),
            "simulated": self.is_simulated,
            "sqnr_db": min(entry["sqnr_db"] for output in outputs for entry in (output, *output["parts"])),
            "outputs": outputs,
            "accuracy": task.accuracy() if truths and isinstance(task, Classify) else None,
            "metric": mean.result()["metric"] if mean else None,
            "task": task.report() if task else None,
            "latency": self._latency(pairs[0], sets[0]),
            "changed": changes.report(pictures, classes),
            "traces": traces,
            "tensors": self._tensors,
            "blame": self._most_to_blame(),
        }

    def _recognize(self, options: TaskOptions, samples: SampleSet) -> TaskOptions:
        graph = self.whole.original.model.graphs[samples.graph_index]
        some = at_most(everything([samples]), RECOGNIZING_SAMPLES)
        known = outputs_from(self.whole.original, some, kernels.thread_count())
        outputs = [known[sample] for sample in sample_ids(some)]
        found = recognize_task(options.for_data(samples), graph, outputs)
        self.diagnostics += coded("task-flags", *suggest_flags(graph, found, outputs))
        return options._replace(name=found.name)

    def _latency(self, pair: Pair, samples: SampleSet) -> Latency:
        """LiteRT's own target is asked even of a Circle model, since LiteRT is what ran it."""
        original = Timed(self.whole.original.model, pair.original_index, self._original_file, has_run=True)
        quantized = self.whole.model
        if "inputs" not in pair.reordered:
            timed = Timed(quantized, pair.quantized_index, self.whole.file)
        else:  # both must take the same sample
            timed = Timed(quantized.copy(), pair.quantized_index)
            inputs = timed.model.graphs[pair.quantized_index].inputs
            inputs[:] = [inputs[pair.feeds.index(position)] for position in range(len(inputs))]
        latency = measure_latency(original, timed, self._timed_target, samples[0] if self.can_time else None)
        if costs := self._timed_target.costs:
            graph = quantized.graphs[pair.quantized_index]
            self.diagnostics += coded("slower", slowness(latency, graph, costs, "`qtool explore` finds faster forms."))
        return latency

    def _measure(
        self, pair: Pair, sets: list[SampleSet], errors: OutputError
    ) -> Iterator[tuple[SampleSet, int, Outputs, Outputs]]:
        """Updates `errors`, and yields each sample with the outputs of both whole models."""
        runs = [(self._bodies, pair)]
        if self.whole is not self._bodies:
            runs.append((self.whole, pair_up(self.whole.original.model, self.whole.model, pair.original_index)))
        if sides := runs[-1][1].reordered:
            self.diagnostics += coded(
                "interface",
                f"{self.whole.model.path} has its {' and '.join(sides)} in another order than the float model. "
                "They are compared in the right pairs, but an application that goes by position must be changed.",
            )
        for samples in sets:
            streams = [
                run_samples(runner, samples)
                for programs, each in runs
                for runner in (
                    programs.original.session(each.original_index),
                    Reordered(self._open(programs, each.quantized_index), each),
                )
            ]
            threads = kernels.thread_count()
            for index, results in enumerate(one_ahead(side_by_side(streams, threads), threads)):
                self._progress("Running both models", index, len(samples))
                errors.update(*samples.without_padding(index, results[0], shaped_like(results[0], results[1])))
                yield samples, index, results[-2], self._alike(results[-2], results[-1])

    def _open(self, programs: _Programs, graph_index: int) -> Runner:
        session = self._runtime.open(programs.run, graph_index, programs.file)
        self.diagnostics += coded("runtime", *getattr(session, "warnings", ()))
        return session

    def _alike(self, reference: Outputs, actual: Outputs) -> Outputs:
        """An output's length may depend on the values, but its number of axes cannot."""
        actual = shaped_like(reference, actual)
        for position, (wanted, got) in enumerate(zip(reference, actual, strict=True)):
            if wanted.ndim != got.ndim:
                shapes = f"as {list(got.shape)}, where the float model has {list(wanted.shape)}"
                cause = f"{self._runtime.title} returns output {position} {shapes}"
                raise RunError(self.whole.model.path, cause, "`qtool check --target` finds what a runtime gets wrong.")
        return actual

    def _trace(
        self, pair: Pair, sets: list[SampleSet], outputs: OutputError, options: TaskOptions, count: int | None
    ) -> TraceReport | None:
        original, model, traced, *_ = self._bodies
        trace = Trace(pair, original, traced, model, self._runtime.kernels, options.postprocessing(pair.original))
        self._stack.callback(trace.close)
        episodes = choose_episodes(sets, outputs.worst_samples(), count or trace.affordable_samples())
        try:
            trace.measure(episodes, self._progress)
        except RunError as error:  # the outputs and the gates stand without it
            self.diagnostics += coded(
                "not-measured", f"The error could not be traced through the tensors: {error.cause}."
            )
            return None
        diagnoser = Diagnoser(trace, self._form, self._names, has_task=self.task is not None)
        suspects = sorted(diagnoser.suspects(), key=lambda meter: meter.effect_db)[:_SUSPECTS]
        first = len(self._tensors)
        self._tensors += [meter.report(pair.signature, self._names.of(meter.match.original)) for meter in trace.meters]
        for meter in suspects:
            index = first + trace.meters.index(meter)
            tensor, (cause, explanation, flags) = self._tensors[index], diagnoser.diagnose(meter)
            self._suspects.append(
                {
                    "signature": pair.signature,
                    "name": tensor["name"],
                    "short_name": tensor["short_name"],
                    "operator": tensor["operator"],
                    "effect_db": meter.effect_db,
                    "tensor": index,
                    "cause": cause,
                    "explanation": explanation,
                    "flags": flags,
                    **meter.distributions(),
                }
            )
        return {
            "signature": pair.signature,
            "matching": trace.matching,
            "kernels": self._runtime.kernels if traced.model is model else "simulated",
            "samples": sum(len(episode.indices) for episode in episodes),
        }

    def _most_to_blame(self) -> list[Suspect]:
        ranked = sorted(self._suspects, key=lambda suspect: suspect["effect_db"])[:_SUSPECTS]
        return [suspect for suspect in ranked if suspect["effect_db"] < ranked[0]["effect_db"] + _SUSPECT_MARGIN_DB]
