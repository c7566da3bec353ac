"""Names the tensors whose error costs the outputs most, with the cause and the flags that should mend it.

The ranking rests on measured effects alone. The rules here only explain it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qtool.analysis.comparison.tensor_meter import TensorMeter, has_weights
from qtool.analysis.comparison.tracing import Trace
from qtool.evaluation.sqnr import BEST_DB
from qtool.model import Operator, Tensor
from qtool.model.names import ShortNames
from qtool.operators import RECORDS, Trait, has_trait, record_of
from qtool.reports import advice

# A range this many times wider than its values wastes two bits.
_WASTEFUL = 4
_UNEVEN = 8
# A softmax ignores whatever is this far below zero, so a range needs to go no further for a mask.
_MASK_DEPTH = 30.0
_MAX_PATH = 5
_NO_LOGIT = -5.0  # a sigmoid gives under 1% here, which no task acts on


class Diagnosis(NamedTuple):
    cause: str
    explanation: str
    flags: list[str]


class Diagnoser:
    """For one signature."""

    def __init__(self, trace: Trace, form: advice.Form, names: ShortNames, *, has_task: bool) -> None:
        self._trace, self._wiring, self._form, self._names = trace, trace.wiring, form, names
        self._has_task = has_task
        self._is_ours = trace.matching == "origins"
        self._meters = {meter.match.original: meter for meter in trace.meters}

    def suspects(self) -> list[TensorMeter]:
        """The tensors that have an effect. Harm that one tensor forces on another is charged to the first."""
        charged = {meter: self._range_setter(meter) or self._uneven_input(meter) for meter in self._meters.values()}
        effects = {meter: meter.effect_db for meter in charged}
        for meter, culprit in charged.items():
            if culprit:
                culprit.effect_db = min(culprit.effect_db, effects[meter])
        culprits = set(charged.values())
        found = (m for m in charged if m.effect_db < BEST_DB and (m in culprits or not charged[m]))
        return [meter for meter in found if not (self._has_task and self._clips_only_noes(meter))]

    def _clips_only_noes(self, meter: TensorMeter) -> bool:
        """Logits are clipped on purpose where they all mean "no". On a photo of nothing, SQNR makes much of that."""
        if not (meter.clip_range and meter.range[0] < meter.clip_range[0] < _NO_LOGIT):
            return False
        moves = Trait.REORDERS | Trait.JOINS | Trait.CUTS
        path = self._path(
            meter.match.original, lambda op, _: op.kind == "LOGISTIC", lambda op: has_trait(op, moves), math.inf
        )
        return bool(path) and meter.range[1] <= meter.clip_range[1] and self._suffers_from_clipping(meter)

    def diagnose(self, meter: TensorMeter) -> Diagnosis:
        by_place = (self._mask, self._join, self._steep, self._fixed)
        by_values = (self._clipping, self._kernel, self._uneven, self._wide, self._outliers)
        return next(filter(None, (rule(meter) for rule in (*by_place, *by_values))), None) or self._rounding(meter)

    def _range_setter(self, meter: TensorMeter) -> TensorMeter | None:
        """A later tensor with the same range that, unlike this one, needs it."""
        if not _is_wasteful(meter):
            return None

        def has_same_step(op: Operator) -> bool:
            other = self._meter_of(op)
            return other is None or 0.8 < other.step / meter.step < 1.25

        def needs_it(op: Operator, _: Tensor) -> bool:
            other = self._meter_of(op)
            return other is not None and has_same_step(op) and other.span > meter.span * _WASTEFUL

        path = self._path(meter.match.original, needs_it, has_same_step)
        return self._meter_of(path[-1]) if path else None

    def _uneven_input(self, meter: TensorMeter) -> TensorMeter | None:
        """An input whose uneven channels this layer's weights undo, which makes the weights as uneven."""
        op = meter.operator
        if not (op and op.kind in ("CONV_2D", "FULLY_CONNECTED") and _exceeds_rounding(meter)):
            return None
        source, weights = self._meters.get(op.operand(0)), self._wiring.source(op.operand(1))
        if not (source and self._uneven(source) and weights.is_constant and not weights.sparsity):
            return None
        lows, highs = source.channel_ranges
        if weights.shape[-1:] != lows.shape or source.match.factors is not None:
            return None
        reach = np.abs(weights.real()).reshape(-1, lows.size).max(axis=0)
        live = (highs > lows) & (reach > 0)
        spans = (highs - lows)[live]
        return source if spans.size and np.log(spans * reach[live]).std() < np.log(spans).std() / 2 else None

    def _mask(self, meter: TensorMeter) -> Diagnosis | None:
        low, high = meter.range
        if not meter.clip_range or low > -max(_MASK_DEPTH, _WASTEFUL * high):
            return None
        path = self._path(meter.match.original, lambda op, _: has_trait(op, Trait.IGNORES_LOW_VALUES))
        overshoot = max(meter.clip_range[0] - low, high - meter.clip_range[1])  # less than a step is rounding
        if not path or (overshoot > meter.step and self._suffers_from_clipping(meter)):
            return None
        if meter.clip_range[0] > -2 * (_MASK_DEPTH + max(high, 0)) and meter.clipped_percent:
            return self._rounding(meter)  # the mask is clipped, as it should be
        return Diagnosis(
            "mask",
            f"Values down to {low:.3g}, as of a mask, stretch its range, so those that matter are rounded in steps of "
            f"{meter.step:.3g}.",
            self._or_requantize(self._keep_float_through(meter, path)),
        )

    def _join(self, meter: TensorMeter) -> Diagnosis | None:
        if not (meter.operator and has_trait(meter.operator, Trait.JOINS) and meter.clip_range):
            return None
        spans = [self._meters[t].span for t in meter.operator.operands if t in self._meters and self._meters[t].span]
        if not spans or min(spans) * _WASTEFUL > meter.span:
            return None
        return Diagnosis(
            "concatenation",
            f"It joins values that span {min(spans):.3g} with values that span {meter.span:.3g}, and all must share "
            f"a step of {meter.step:.3g}.",
            self._keep_float(meter),
        )

    def _steep(self, meter: TensorMeter) -> Diagnosis | None:
        def is_steep(op: Operator, tensor: Tensor) -> bool:
            # Every tensor of a residual stream leads to a normalization's root, but only a magnitude suffers there.
            steep_at_zero = record_of(op).pole is not None or has_trait(op, Trait.NONNEGATIVE_INPUT)
            is_magnitude = meter.range[0] >= 0 and steep_at_zero and tensor is op.inputs[-1]
            return op.kind == "LOG" or is_magnitude

        def keeps_scale(op: Operator) -> bool:
            """A filter bank, unlike a learned layer, sums energies and needs no ReLU to keep them positive."""
            result = self._meter_of(op)
            return not has_weights(op) or (op.activation == "NONE" and result is not None and result.range[0] >= 0)

        path = self._path(meter.match.original, is_steep, keeps_scale) if meter.clip_range else []
        if not path:
            return None
        return Diagnosis(
            "small-values",
            f"Its values go on to {path[-1].kind}, which magnifies the error of those near zero, and its step of "
            f"{meter.step:.3g} is too coarse for them.",
            self._keep_float_through(meter, path),
        )

    def _fixed(self, meter: TensorMeter) -> Diagnosis | None:
        op = meter.quantized_operator
        if not (op and meter.clip_range and op.kind in RECORDS and RECORDS[op.kind].scale_rule == "fixed"):
            return None
        if self._suffers_from_clipping(meter):
            loss = f"span {_interval(meter.clip_range)}, but the float values span {_interval(meter.range)}"
        else:
            loss = f"have a fixed step of 1/{1 / meter.step:.0f}, so values under half of that become 0"
        explanation = f"The results of {meter.match.quantized.dtype} {op.kind} {loss}."
        return Diagnosis("fixed-range", explanation, self._keep_float(meter))

    def _clipping(self, meter: TensorMeter) -> Diagnosis | None:
        if not (meter.clip_range and self._suffers_from_clipping(meter)):
            return None
        return Diagnosis(
            "clipping",
            f"Its values span {_interval(meter.range)}, but its range is {_interval(meter.clip_range)}, so "
            f"{meter.clipped_percent:.3g}% are clipped. The calibration data may be unlike this data.",
            self._set_range(meter, *meter.clip_range),
        )

    def _kernel(self, meter: TensorMeter) -> Diagnosis | None:
        op = meter.quantized_operator
        if not op or not _exceeds_rounding(meter):
            return None
        role = RECORDS[op.kind].weights if op.kind in RECORDS else None
        operand = (
            op.operand(role.position) if role else op.operand(0) if meter.is_rescaled else None
        )  # a GATHER's table
        weights = operand and self._trace.twin_wiring.source(operand)
        if not (weights and weights.is_constant):
            explanation = "Its error comes from inside the operator, not from rounding its result."
            return Diagnosis("operator", explanation, self._keep_float(meter))
        has_one_scale = weights.quantization and weights.quantization.scale.size == 1 and not meter.is_rescaled
        if has_one_scale and role and op.kind != "BATCH_MATMUL" and weights.shape[role.axis(op)] > 1:
            explanation = "Its weights have one scale for all channels, which is too coarse for the small ones."
            return Diagnosis("weights", explanation, self._form.per_channel() or self._keep_float(meter))
        is_dynamic = any(t.quantization for t in op.operands) and not op.outputs[0].quantization
        is_dynamic &= record_of(op).is_layer  # a lookup's ids are exact
        explanation = f"Its error comes from rounding its {weights.dtype} weights{' and its inputs' * is_dynamic}."
        return Diagnosis(
            "weights", explanation, self._or_requantize(self._form.wider_weights() or self._keep_float(meter))
        )

    def _uneven(self, meter: TensorMeter) -> Diagnosis | None:
        lows, highs = (meter.kept(ends) for ends in meter.channel_ranges)
        spans = (highs - lows)[highs > lows]
        narrow = float(np.quantile(spans, 0.25)) if spans.size > 1 else np.inf
        if not meter.clip_range or narrow * _UNEVEN > meter.span:
            return None
        return Diagnosis(
            "uneven-channels",
            f"Its channels differ in range by {meter.span / narrow:.0f} to 1 or more and share one step, so a quarter "
            f"of them get at most {narrow / meter.step + 1:.0f} codes.",
            self._or_requantize(self._more_bits(meter)),
        )

    def _wide(self, meter: TensorMeter) -> Diagnosis | None:
        if not (meter.clip_range and meter.span and _is_wasteful(meter)):
            return None
        waste = f"Its range is {_interval(meter.clip_range)}, but its values span only {_interval(meter.range)}."
        if meter.inherits_range:
            reason, flags = "The operator passes on the range of its input.", self._keep_float(meter)
        else:
            reason, flags = "The calibration data may hold an outlier.", self._set_range(meter)
        return Diagnosis("wide-range", f"{waste} {reason}", self._or_requantize(flags))

    def _outliers(self, meter: TensorMeter) -> Diagnosis | None:
        if meter.tiny_percent < 50:
            return None
        return Diagnosis(
            "outliers",
            f"Rare values stretch it to {_interval(meter.range)}, while {meter.tiny_percent:.0f}% of those that are "
            f"not zero lie within two steps of zero.",
            self._or_requantize(self._keep_float_through(meter, self._wiring.readers(meter.match.original))),
        )

    def _rounding(self, meter: TensorMeter) -> Diagnosis:
        step = f" to steps of {meter.step:.3g}" if meter.clip_range else ""
        return Diagnosis("rounding", f"Nothing is amiss but ordinary rounding{step}.", self._more_bits(meter))

    def _suffers_from_clipping(self, meter: TensorMeter) -> bool:
        """Whether clipping causes at least half of the tensor's effect."""
        if not meter.clipping_noise or meter.inherits_range:
            return False
        return self._trace.effect_of_clipping(meter) < meter.effect_db + 3

    def _or_requantize(self, flags: list[str]) -> list[str]:
        """For a fault that qtool mends by default, so that another tool's model needs no more than that."""
        return flags if self._is_ours else ["--effort", "normal"]

    def _keep_float(self, meter: TensorMeter) -> list[str]:
        op, tensor = meter.operator, meter.match.original
        return advice.keep_float([op.outputs[0] if op and tensor not in op.outputs else tensor], self._names)

    def _set_range(self, meter: TensorMeter, *kept: float) -> list[str]:
        """`kept` stay within it: a few traced samples must not narrow what calibration saw."""
        ends = np.concatenate([np.ravel(meter.unscaled(np.asarray(end))) for end in (0, *meter.channel_ranges, *kept)])
        if not -np.inf < (low := ends.min()) < (high := ends.max()) < np.inf:
            return self._keep_float_through(meter, self._wiring.readers(meter.match.original))
        return advice.set_range(meter.match.original, self._names, low, high)

    def _more_bits(self, meter: TensorMeter) -> list[str]:
        readers = self._wiring.readers(meter.match.original) if meter.clip_range else []
        return self._form.wider_activations() or self._keep_float_through(meter, readers) or self._keep_float(meter)

    def _keep_float_through(self, meter: TensorMeter, path: list[Operator]) -> list[str]:
        """A tensor is rounded unless its producer and its readers all stay float."""
        return advice.keep_float((op.outputs[0] for op in [meter.operator, *path] if op and op.outputs), self._names)

    def _meter_of(self, op: Operator) -> TensorMeter | None:
        return self._meters.get(op.outputs[0]) if op.outputs else None

    def _path(
        self,
        start: Tensor,
        is_goal: Callable[[Operator, Tensor], bool],
        may_pass: Callable[[Operator], bool] = lambda op: not has_weights(op),
        longest: float = _MAX_PATH,
    ) -> list[Operator]:
        """The shortest run of operators from a tensor to a goal, which is given an operator and the tensor it reads."""
        paths: dict[Tensor, list[Operator]] = {start: []}
        queue = [start]
        for tensor in queue:
            for op in self._wiring.readers(tensor):
                path = [*paths[tensor], op]
                if is_goal(op, tensor):
                    return path
                if len(path) < longest and may_pass(op):
                    new = [output for output in op.outputs if output not in paths]
                    paths |= dict.fromkeys(new, path)
                    queue += new
        return []


def _is_wasteful(meter: TensorMeter) -> bool:
    return meter.clip_range is not None and meter.span * _WASTEFUL < meter.clip_range[1] - meter.clip_range[0]


def _exceeds_rounding(meter: TensorMeter) -> bool:
    """Whether the operator adds far more error than rounding and clipping its result can explain."""
    return meter.own_noise - meter.clipping_noise > max(3 * meter.rounding_noise, meter.own_noise / 2)


def _interval(ends: tuple[float, float]) -> str:
    return f"{ends[0]:.3g} to {ends[1]:.3g}"
