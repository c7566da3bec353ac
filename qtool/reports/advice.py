"""All advice on flags. It names only those that `quantize` accepts for the target, and that would help the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from qtool.errors import UsageError
from qtool.evaluation.evaluator import Evaluator, Score
from qtool.evaluation.goals import SQNR
from qtool.evaluation.latency import Latency, slowness
from qtool.evaluation.tasks.task import POOR_DB
from qtool.model import Graph, Model, Tensor
from qtool.model.names import ShortNames
from qtool.options.settings import Settings
from qtool.plan.front_end import spectrogram_operators
from qtool.plan.raw_inputs import normalizes_an_input
from qtool.reports.diagnostics import Diagnostic, coded
from qtool.reports.verdict import Verdict
from qtool.runtime.runtimes import Runtime
from qtool.search.constraints import MARGIN_DB, margin_loss
from qtool.targets import TARGETS, target_for
from qtool.targets.modes import STATIC
from qtool.targets.rules import findings
from qtool.targets.target import Target

_MUCH = 0.25  # of a result's error, as a mean square
_HIDDEN_DB = 20.0
_FLOAT_INPUT, _FLOAT_OUTPUT = "--input-type float32 (rounding the input loses much)", "--output-type float32"


def slow_result(quantized: Graph, settings: Settings, latency: Latency) -> str | None:
    costs = settings.target.costs
    return slowness(latency, quantized, costs, _faster_flags(settings)) if costs else None


def _faster_flags(settings: Settings) -> str:
    if settings.mode == "int16":
        return "For a CPU, use --mode int8."
    if settings.weights == "int4":
        return "For speed, use --weights int8."
    if settings.prefer != "speed":
        return f"For a CPU, {'leave out --strict and ' if settings.strict else ''}use --prefer speed."
    if settings.keeps_layers and settings.is_static:
        return "Leave out --mode, so that layers too can be chosen for speed."
    return "" if settings.mode == "weight-only" else "--mode weight-only runs as fast as float, and is as small."


def for_ranking(settings: Settings) -> str:
    if not settings.allows_float:
        return ""
    port = " --output-type float32" * (settings.output_type != "float32")
    return f"To rank such scores, as for an AUC, add --keep-float LOGISTIC{port}."


def possible_targets(model: Model, runtime: Runtime) -> list[Target]:
    """A file does not name its target, but the runtime that the user chose does. The likeliest comes first.

    Circle's targets differ in what they accept, so each one that would run the model is kept in mind.
    """
    for target in () if runtime.is_litert else TARGETS.values():
        if target.runtime and target.runtime.name == runtime.name:
            return [target]
    own = target_for(None, model.format)
    others = [t for t in TARGETS.values() if t is not own and t.format == model.format == "circle"]
    return [own, *(t for t in others if all(finding.severity != "error" for finding in findings(model, t)))]


class Form(NamedTuple):
    """How a model was quantized. Each method gives the flags for one way to more accuracy, if that way is open."""

    targets: Sequence[Target]  # the likeliest first
    mode: str
    weights: str
    ports: Sequence[str]  # the types of its inputs and of its outputs

    @classmethod
    def of_file(cls, model: Model, targets: Sequence[Target]) -> Form:
        types = Counter(t.dtype for t in model.tensors() if t.quantization and t.dtype in STATIC and not t.data)
        sides = model.graphs[0].inputs, model.graphs[0].outputs
        ports = [next((tensor.dtype for tensor in side if tensor.quantization), "float32") for side in sides]
        weights = "int4" if any(tensor.dtype == "int4" for tensor in model.tensors()) else "int8"
        return cls(targets, types.most_common(1)[0][0] if types else "dynamic", weights, ports)

    def wider_activations(self) -> list[str]:
        """None where the target itself would rather widen to float, as one does whose int16 kernels are slow."""
        suits = self.mode != "int16" and self.targets[0].wider_types[:1] == ("int16",) and self._accepts("int16")
        return ["--mode", "int16"] if suits else []

    def wider_weights(self) -> list[str]:
        return ["--weights", "int8"] if self.weights == "int4" else []

    def per_channel(self) -> list[str]:
        flags = ["--granularity", "per-channel"]
        if self._accepts(self.mode, "per-channel"):
            return flags
        return ["--mode", "int8", *flags] if self.mode == "uint8" and self._accepts("int8", "per-channel") else []

    def _accepts(self, mode: str, granularity: str = "per-tensor") -> bool:
        try:
            for target in self.targets:
                # Where integer ports are the default, they follow the mode.
                ports = [mode if target.integer_io and port == self.mode else port for port in self.ports]
                target.validate(mode, self.weights, 0, granularity, *ports)
        except UsageError:
            return False
        return True


def keep_float(tensors: Iterable[Tensor], names: ShortNames) -> list[str]:
    return [word for tensor in dict.fromkeys(tensors) for word in ("--keep-float", _typed(names.of(tensor)))]


def set_range(tensor: Tensor, names: ShortNames, low: float, high: float) -> list[str]:
    return ["--set-range", f"{_typed(names.of(tensor))}={low:.4g}:{high:.4g}"]


def _typed(name: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in name)


def on_verdict(
    verdict: Verdict, model: Model, settings: Settings, score: Score | None, evaluator: Evaluator | None
) -> list[Diagnostic]:
    """A poor result gets a warning. A fair one gets a note, unless a goal of the user's has replaced the margin."""
    if score is None or verdict["grade"] not in ("poor", "fair"):
        return []
    remedies = remedies_for(model, settings, score, evaluator)
    if verdict["grade"] == "poor":
        return coded("poor", f"The result is poor: {verdict['reason']}. {remedies}")
    return [] if settings.goals else coded("outside-margin", remedies, severity="note")


def remedies_for(model: Model, settings: Settings, score: Score, evaluator: Evaluator | None) -> str:
    """Whole sentences."""
    for_ports = _for_ports(model, settings, score, evaluator)
    remedies = [*for_ports, *_for_weights(settings)]
    if settings.target.integer_only and evaluator and any(map(spectrogram_operators, evaluator.reference.graphs)):
        remedies.append("an export that takes the spectrogram as its input, since int8 loses quiet sounds in it")
    if not settings.effort.refines:
        remedies.insert(0, "--effort normal")
    elif settings.costs and settings.is_static and not (settings.keeps_layers or settings.goals or remedies):
        if score.task and margin_loss(score) <= 1 and not score.task.failed_check():
            return "The search went by the estimated loss. Run `qtool compare` on more samples, or give a --goal."
        # The search was free to give every layer float activations, so no goal and no more effort would gain much.
        larger = "Try --mode float16, which halves the float weights." * settings.could_be_float16
        return f"The search found no form with 8-bit weights that does clearly better. {larger}".strip()
    remedies += _for_activations(settings, score, may_set_goal=not for_ports)
    return f"Try {', or '.join(remedies or ['quantization-aware training'])}."


def _for_ports(model: Model, settings: Settings, score: Score, evaluator: Evaluator | None) -> list[str]:
    """Where both sides are to blame, a float port on one alone does nothing."""
    inputs, outputs = list(_for_inputs(model, settings, score, evaluator)), list(_for_outputs(model, settings, score))
    if inputs and _FLOAT_OUTPUT in outputs:
        outputs.remove(_FLOAT_OUTPUT)
        inputs = [f"--input-type float32 with {_FLOAT_OUTPUT}" if each == _FLOAT_INPUT else each for each in inputs]
    return inputs + outputs


def _for_inputs(model: Model, settings: Settings, score: Score, evaluator: Evaluator | None) -> Iterator[str]:
    ports = (port for graph in model.entry_graphs() for port in graph.inputs)
    if not (evaluator and any(port.dtype in ("int8", "uint8") for port in ports)):
        return
    if margin_loss(rounded := evaluator.score_inputs(model)) > _MUCH * margin_loss(score):
        is_raw, graph = normalizes_an_input(evaluator.reference), model.graphs[0]
        # An 8-bit reader would round a float input all the same. It is widened for speed, or if it ruins the result.
        is_unpacked = any(op.kind == "DEQUANTIZE" and op.operand(0) in graph.inputs for op in graph.operators)
        may_help = is_raw or is_unpacked or settings.target.costs or rounded.figures[SQNR] < POOR_DB
        if "float32" in settings.target.wider_types and may_help:
            yield _FLOAT_INPUT
        elif is_raw:
            yield "an export that takes its input already normalized"
        if not settings.input_type_given and (flags := _form_of(settings).wider_activations()):
            yield " ".join(flags)


def _for_outputs(model: Model, settings: Settings, score: Score) -> Iterator[str]:
    wider = settings.target.wider_types
    if not score.errors:
        return
    worst = min(score.errors, key=lambda error: error.sqnr).part
    # A regressor far below its plain SQNR has an offset or a large quantity, which takes all the codes of its output.
    if worst.is_whole and score.figures[SQNR] > score.sqnr - _HIDDEN_DB:
        return
    ports = (port for graph in model.entry_graphs() for port in graph.outputs[worst.output : worst.output + 1])
    if any(port.dtype in ("int8", "uint8") for port in ports) and not settings.split_outputs:
        if worst.column is None and not worst.is_whole:
            yield "--split-outputs"
        elif not wider:
            yield "an export whose output columns have like sizes"
        if "float32" in wider:
            yield _FLOAT_OUTPUT
        elif "int16" in wider:
            yield f"--output-type int16 with {_modest_goal(score)}"


def _for_weights(settings: Settings) -> Iterator[str]:
    form = _form_of(settings)
    has_room_for_blocks = settings.mode in settings.target.block_modes and not settings.max_bytes
    if settings.weights == "int4" and has_room_for_blocks and not settings.block_size:
        yield "--block-size 32"
    if flags := form.wider_weights():
        yield " ".join(flags) + " without --block-size" * bool(settings.block_size)
    if settings.granularity == "per-tensor" and settings.mode != "float16" and (flags := form.per_channel()):
        yield " ".join(flags)
    if settings.max_bytes:
        yield "a larger --max-bytes"


def _for_activations(settings: Settings, score: Score, may_set_goal: bool) -> Iterator[str]:
    """A goal widens no port, so it is out of reach where those are to blame."""
    if settings.target.integer_only or not settings.target.wider_types:
        return
    if settings.strict:
        yield "leaving out --strict"
    elif settings.costs and settings.is_static and settings.keeps_layers:
        yield "leaving out --mode, so that each layer's precision is chosen"
    elif may_set_goal and settings.goals:
        yield "a stricter goal"
    elif may_set_goal and not (settings.max_bytes or (settings.costs and settings.is_static)):
        if settings.input_type == settings.mode and (flags := _form_of(settings).wider_activations()):
            yield " ".join(flags)  # which widens the ports too
        yield _modest_goal(score)


def _form_of(settings: Settings) -> Form:
    return Form([settings.target], settings.mode, settings.weights, (settings.input_type, settings.output_type))


def _modest_goal(score: Score) -> str:
    """The next line that the result misses: that for poor, or else the margin."""
    if (task := score.task) and not task.is_against_labels and not task.failed_check():
        figure = task.figures[task.headline]
        if figure.poor and task.is_headline_poor():
            return f"--goal {task.headline}={figure.poor:g}"
        if task.options.name == "language" and task.loss() > task.margin:  # the margin would take float weights
            return f"--goal kl={task.result()['kl'] / 2:.2g}"
        if figure.whole and task.loss() > task.margin:
            return f"--goal {task.headline}={figure.whole * (1 - task.margin):g}"
    sqnr = score.figures[SQNR]  # a regressor's is against its variation
    return f"--min-sqnr {POOR_DB if sqnr < POOR_DB else max(MARGIN_DB, round(sqnr + 6)):g}"
