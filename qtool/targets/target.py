"""What every target can be asked. The planner and `qtool check` rely on the same answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Set
from typing import TYPE_CHECKING, Any, ClassVar

from qtool.errors import UsageError
from qtool.model import Graph, Model, Operator, Tensor
from qtool.operators import RECORDS, ScaleRule
from qtool.targets.finding import Finding
from qtool.targets.kernels import KernelTable
from qtool.targets.quirks import Quirk
from qtool.targets.weight_forms import FormTable, WeightForm
from qtool.transforms.respell.steps import Mend, mend
from qtool.transforms.statistics import Statistics

if TYPE_CHECKING:
    from qtool.runtime.runtimes import Runtime
    from qtool.targets.costs import Costs
    from qtool.targets.view import OperatorView

# The lowest and highest real value that a tensor takes.
Bounds = Callable[[Tensor], tuple[float, float]]

Rule = Callable[["OperatorView"], Iterator[Finding]]

STATIC = ("int8", "int16", "uint8")


class Target:
    """A precision is "float32", "dynamic", or the type of quantized activations."""

    name: ClassVar[str]
    title: ClassVar[str]
    runtime: Runtime | None = None  # if it can be installed here
    costs: Costs | None = None  # without them, nothing is planned for speed
    simulated = False  # LiteRT has no kernels for its quantization scheme, so results are measured in float
    evidence = "run"  # or "read", where its rules come from source code alone

    format = "tflite"
    also_reads: tuple[str, ...] = ()  # other formats that it runs as they are
    imports: tuple[str, ...] = ()  # other formats that its own tools convert
    reads_offset_buffers = True  # weights that are stored after the flatbuffer
    reads_sparse_weights = False
    static_memory = False  # it runs one signature, at the stored shapes

    mode_with_data = "int8"
    mode_without_data: str | None = None
    granularity = "per-channel"
    integer_io = False
    integer_only = False  # it has no float kernels to fall back on
    wider_types: tuple[str, ...] = ("int16", "float32")

    modes: tuple[str, ...]
    int4_modes: tuple[str, ...] = ()
    block_modes: tuple[str, ...] = ()
    weight_forms: ClassVar[FormTable]  # at precision "weight-only", a DEQUANTIZE reads the weights
    conversions: ClassVar[dict[str, tuple[str, ...]]]  # what QUANTIZE or DEQUANTIZE makes of each type
    kernels: ClassVar[KernelTable] = {}  # a kernel that is not listed is not claimed
    miscomputed: ClassVar[KernelTable] = {}  # kernels that run without an error, and give wrong values
    float_only = frozenset({"FLOOR", "CEIL", "ROUND", "SIGN", "L2_POOL_2D", "CONV_3D"})  # of the kinds without a record
    mixes_types = False  # an operator's output may have another type than its input, and its constants several scales
    narrow_slopes = True  # PRELU's slopes have 8 bits, even beside int16 activations
    fixed_scale_tolerance = 0.001

    # Its own rules, beside those that hold everywhere.
    quirks: tuple[Quirk, ...] = ()
    operator_rules: tuple[Rule, ...] = ()  # for every operator that it has a kernel for
    integer_rules: tuple[Rule, ...] = ()  # for full-integer operators whose types and weights are in order

    def validate(
        self, mode: str, weights: str, block_size: int, granularity: str, input_type: str, output_type: str
    ) -> None:
        """Refuses flags whose result this target would not run, or would compute wrongly."""
        if mode not in self.modes:
            raise UsageError(f"{self.title} cannot run --mode {mode} correctly. Use --mode {either(self.modes)}.")
        if weights == "int4":
            self._require_mode("--weights int4", mode, self.int4_modes)
        if block_size:
            self._require_mode("--block-size", mode, self.block_modes)
            if weights != "int4":
                raise UsageError("Only int4 weights are computed correctly in blocks. Add --weights int4.")
            if block_size < 0 or block_size % 2:
                raise UsageError(f"--block-size must be even, not {block_size}. Multiples of 32 run fastest.")
        if mode in STATIC:
            self._validate_port("--input-type", mode, input_type, mode)
            self._validate_port("--output-type", mode, mode, output_type)

    def finish(self, model: Model) -> list[str]:
        """Edits a quantized model for the last time, without changing what it computes. Returns notes for the user."""
        return []

    def _require_mode(self, flag: str, mode: str, modes: tuple[str, ...]) -> None:
        if mode not in modes:
            remedy = f"Use --mode {either(modes)}, or leave it out" if modes else "Leave it out"
            raise UsageError(f"{self.title} cannot run {flag} in --mode {mode}. {remedy}.")

    def _validate_port(self, flag: str, mode: str, source: str, result: str) -> None:
        if source and result and source != result and not self.can_convert(source, result):
            raise UsageError(f"{self.title} cannot convert {source} to {result} correctly. Use {flag} {mode}.")

    def refusal(self, op: Operator, precision: str, bounds: Bounds | None = None) -> str | None:
        """Why an operator of the float graph cannot have this precision; None if it can.

        A few kernels are right only for some values. Without the calibrated `bounds`, DIV is refused.
        """
        if reason := self.kernel_fault(op, precision) or self.operand_fault(op, precision):
            return reason
        if precision not in STATIC:
            return None
        if RECORDS[op.kind].matrices and (op.kind, precision) != ("UNIDIRECTIONAL_SEQUENCE_LSTM", "int8"):
            return f"qtool has no {precision} form of {op.kind}"
        return self.value_fault(op, precision, bounds)

    def kernel_fault(self, op: Operator, precision: str) -> str | None:
        """Why no operator of this kind runs correctly at this precision."""
        precisions, words = self.precisions(op), "dynamic range" if precision == "dynamic" else precision
        if precision in precisions:
            return None
        if precision in self.miscomputed.get(op.kind, ()):
            return f"{self.title} computes {op.label} wrongly in {words}"
        has_others = precisions or op.kind in self.miscomputed
        return f"{self.title} has no {f'{words} ' if has_others else ''}kernel for {op.label}"

    def precisions(self, op: Operator) -> tuple[str, ...]:
        return self.kernels.get(op.label, ())

    def operand_fault(self, op: Operator, precision: str) -> str | None:
        """Why this operator's shapes, constants or options rule out a kernel that exists."""
        faults = (quirk.fault for quirk in self.quirks if quirk.fault and quirk.concerns(op, precision))
        return next((fault.format(kind=op.kind) for fault in faults), None)

    def value_fault(self, op: Operator, dtype: str, bounds: Bounds | None) -> str | None:
        """Why the values that it meets rule out an integer kernel."""
        return None

    def fallback(self, op: Operator, precision: str) -> str | None:
        """Why it runs correctly, but not on the target's accelerator."""
        return None

    def weight_form(
        self, op: Operator, precision: str, weights: str, granularity: str, block_size: int
    ) -> WeightForm | None:
        """The form closest to the one asked for that runs correctly; None to leave the weights float."""
        if precision == "dynamic" and self.kernel_fault(op, "int8" if op.kind == "GATHER" else precision):
            return None
        accepted = self.accepted_forms(op, precision)
        forms = self._candidates(op, precision, weights, granularity == "per-channel", block_size)
        return next((form for form in forms if form.code in accepted), None)

    def _candidates(
        self, op: Operator, precision: str, weights: str, per_channel: bool, block_size: int
    ) -> Iterator[WeightForm]:
        role = RECORDS[op.kind].weights if op.kind in RECORDS else None
        if block_size and role and op.operand(role.position).shape[-1] % block_size == 0:
            yield WeightForm(weights, False, True, block_size)
        for dtype in (weights, "int8", "uint8", "int16"):
            for choice in (per_channel, not per_channel):
                yield WeightForm(dtype, choice, dtype != "uint8")

    def accepted_forms(self, op: Operator, precision: str) -> list[str]:
        by_kind = self.weight_forms.get(precision, {})
        return by_kind.get(op.kind, by_kind.get("*", "")).split()

    def scale_rule(self, op: Operator, dtype: str) -> ScaleRule:
        rule = RECORDS[op.kind].scale_rule
        return "free" if rule == "fixed" and self.fixed_output(op, dtype) is None else rule

    def needs_symmetric_inputs(self, op: Operator) -> bool:
        """Whether its 8-bit kernel is right only for inputs whose zero point is 0."""
        return False

    def channel_constants(self, op: Operator, dtype: str, granularity: str) -> tuple[int, ...]:
        """The operands other than weights that need a scale for each index of their last axis."""
        return ()

    def tolerates(self, op: Operator, dtype: str) -> bool:
        """Whether its own kernel is right even where the scale rule is broken."""
        return False

    def fixed_output(self, op: Operator, dtype: str) -> tuple[float, int] | None:
        fixed = RECORDS[op.kind].fixed if op.kind in RECORDS else None
        if fixed is None:
            return None
        if dtype == "int16":
            return None if op.kind == "LOG_SOFTMAX" else (1 / 32768, 0)  # the others lie within [-1, 1]
        return fixed[0], fixed[1] + (128 if dtype == "uint8" else 0)

    def can_convert(self, source_dtype: str, dtype: str) -> bool:
        return dtype in self.conversions.get(source_dtype, ())

    def misreads_int32_bias(self, op: Operator) -> bool:
        """Of a layer with int16 activations, whose usual bias is int64."""
        return op.kind == "DEPTHWISE_CONV_2D"

    def lower(self, graph: Graph, mode: str, stats: Statistics, keep: Set[Tensor]) -> None:
        """Applies its own passes to a float graph, after those that every target gets. The tensors in `keep` stay."""
        if self.quirks:
            mend(graph, stats, lambda op: self.mends(op, mode))

    def mends(self, op: Operator, mode: str) -> list[Mend]:
        """For float too, since any operator may yet be kept so."""
        return [q.mend for q in self.quirks if q.mend and (q.concerns(op, mode) or q.concerns(op, "float32"))]

    def needs_simulation(self, model: Model) -> bool:
        """Whether LiteRT cannot stand in for it on this quantized model."""
        from qtool.targets.litert import is_foreign_to_litert

        return self.simulated or is_foreign_to_litert(model)

    def load(self, model: Model, path: str | None) -> Iterator[str]:
        """Where its runtime is LiteRT: loads the model in each way, and yields their titles. `path` may hold it."""
        yield from ()

    def model_findings(self, model: Model) -> Iterator[Finding]:
        """Its rules that concern more than one operator."""
        yield from ()

    def weight_findings(self, model: Model) -> Iterator[Finding]:
        """Its rules that must read the weights, which only `check` takes the time for."""
        yield from ()

    def arena(self, model: Model) -> dict[str, Any] | None:
        """An estimate of the memory that an application must set aside."""
        return None


def either(choices: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))
