"""Decides a type and parameters for every tensor. It edits nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from qtool.errors import FileError
from qtool.model import Graph, Operator, Quantization, Tensor
from qtool.model.split_outputs import part_name
from qtool.operators import RECORDS, Range, Trait, has_trait, record_of
from qtool.options.rules import Choice
from qtool.plan import lstm, weights
from qtool.plan.decision import Decision, forced_float
from qtool.plan.distances import CLIPS_ANOMALIES, DISTANCE, beyond_distances, scores_anomalies
from qtool.plan.encodings import FLOAT, Encoding, EncodingChooser, Reader
from qtool.plan.heads import INDICES, UNLIKE, across_thresholds
from qtool.plan.precision import (
    WHOLE_NUMBERS,
    data_positions,
    decide,
    is_float,
    stored_positions,
    weight_positions,
)
from qtool.plan.prepared import Prepared
from qtool.plan.raw_inputs import default_input_type
from qtool.targets.modes import STATIC
from qtool.targets.weight_schemes import WeightScheme
from qtool.transforms.layers import is_layer, output_channels, role_of
from qtool.transforms.missing_values import takes_nan
from qtool.transforms.patterns.matcher import Approximation
from qtool.transforms.useful_ranges import useful_ranges

Slot = tuple[Operator, int]

# Kernels take a multiplier under half of this for zero, and a pruned filter would then lose its bias.
_LEAST_MULTIPLIER = 2.0**-31


@dataclass(eq=False, repr=False)
class Plan:
    """The type and parameters of every tensor, with the reasons."""

    decisions: dict[Operator, Decision]
    encodings: dict[Tensor, Encoding] = field(default_factory=dict)  # as written; a missing tensor stays as it is
    reads: dict[Reader, Encoding] = field(default_factory=dict)  # as read; a missing reader takes the original type
    constants: dict[Slot, Tensor] = field(default_factory=dict)  # finished weights and biases
    weight_schemes: dict[Slot, WeightScheme] = field(default_factory=dict)
    lowest_codes: dict[Slot, int] = field(default_factory=dict)  # the kernel stops on a lower one
    notes: list[str] = field(default_factory=list)
    approximations: list[Approximation] = field(default_factory=list)
    split: list[Tensor] = field(default_factory=list)  # joined outputs, whose parts are returned instead

    def precision_of(self, op: Operator) -> str:
        return self.decisions[op].precision if op in self.decisions else "float32"

    def weight_users(self) -> dict[Tensor, list[Slot]]:
        """All that read each of the quantized weights, in any signature."""
        users: dict[Tensor, list[Slot]] = {}
        for slot in self.weight_schemes:
            users.setdefault(self.constants[slot], []).append(slot)
        return users

    def input_scale(self, op: Operator) -> float:
        """Of a full-integer operator's first data input."""
        return self.reads[op, data_positions(op)[0]].scale


class Planner:
    """Remembers the weights that it has quantized, so that shared ones stay shared and a second plan is cheap."""

    def __init__(self, feedback: Sequence[tuple[int, int, int]] = (), fitted_graphs: Collection[int] = ()) -> None:
        self._feedback = feedback  # (graph, output, input), as indices
        self._fitted_graphs = fitted_graphs  # GPTQ will round their layers anew
        self._params: dict[object, Quantization] = {}
        self._constants: dict[object, Tensor] = {}

    def plan(self, prepared: Prepared, *, is_final: bool = False) -> Plan:
        """`is_final` says that no GPTQ follows after all."""
        plan = Plan(decide(prepared), approximations=prepared.approximations, split=prepared.split)
        if prepared.settings.split_outputs and not plan.split:
            plan.notes.append("--split-outputs found no output that joins unlike quantities and can be taken apart.")
        params = {
            slot: self._weight_params(prepared, slot, form) for slot, form in _weight_schemes(prepared, plan).items()
        }
        if prepared.settings.is_static:
            self._plan_activations(prepared, plan, params)
            if misfits := _unfit_for_their_scales(prepared, plan):
                choices = {op.outputs[0]: Choice("float32", reason) for op, reason in misfits.items()}
                plan = self.plan(replace(prepared, choices=prepared.choices | choices), is_final=is_final)
                plan.decisions |= {op: forced_float(reason) for op, reason in misfits.items()}
                return plan
        for op, decision in plan.decisions.items():
            if decision.precision == "float16":
                for position in stored_positions(op, "float16"):
                    tensor = op.operand(position)
                    key = (tensor.data, tensor.shape)
                    plan.constants[op, position] = self._constants.setdefault(key, weights.float16_constant(tensor))
        users: defaultdict[int, list[Slot]] = defaultdict(list)  # shared weights have one object for their parameters
        for slot, chosen in params.items():
            users[id(chosen)].append(slot)
        indices = () if is_final else self._fitted_graphs
        fitted = {op for index in indices for op in prepared.model.graphs[index].operators}
        for slots in users.values():
            shared = with_room_for_biases(plan, slots, params[slots[0]])
            cancels = prepared.settings.effort.refines and not shared.block_size
            cancels = cancels and all(op not in fitted and _gains_by_squant(op) for op, _ in slots)
            for slot in slots:
                self._plan_weights(plan, slot, shared, cancels)
        return plan

    def _weight_params(self, prepared: Prepared, slot: Slot, form: WeightScheme) -> Quantization:
        op, position = slot
        tensor, role = op.operand(position), RECORDS[op.kind].weights
        axis = role.axis(op) if role else 0
        key = (tensor.data, tensor.shape, form, axis)
        if key not in self._params:
            params = weights.weight_params(
                tensor, form, axis, form.dtype == "int4" and prepared.settings.effort.refines
            )
            if params is None:
                remedy = "Export the model again from weights that are finite."
                raise FileError(prepared.model.path, f"the weights {tensor.name} hold NaN or infinity", remedy)
            self._params.setdefault(key, params)  # another thread's may have come first
        return self._params[key]

    def _plan_weights(self, plan: Plan, slot: Slot, params: Quantization, cancels_errors: bool) -> None:
        op, position = slot
        tensor, precision = op.operand(position), plan.precision_of(op)
        if precision in STATIC and op.kind == "EMBEDDING_LOOKUP":
            params = plan.encodings[op.outputs[0]].quantization or params
        elif bias_slot := _integer_bias(plan, slot):
            bias = op.operand(bias_slot[1])
            plan.constants[bias_slot] = weights.quantized_bias(
                bias, bias.real(), plan.input_scale(op), params, precision
            )
        dtype = plan.weight_schemes[slot].dtype
        grid = dtype, params.axis, params.block_size, hash(params.scale.tobytes())
        key = (tensor.data, tensor.shape, grid, cancels_errors)
        if key not in self._constants:
            if cancels_errors:
                stored = weights.squant_constant(tensor, dtype, params, role_of(op).axis(op))
            else:
                stored = weights.quantized_constant(tensor, dtype, params)
            self._constants.setdefault(key, stored)
        plan.constants[slot] = self._constants[key]

    def _plan_activations(self, prepared: Prepared, plan: Plan, params: dict[Slot, Quantization]) -> None:
        model = prepared.model
        dtypes = {op: decision.precision for op, decision in plan.decisions.items() if decision.precision in STATIC}
        ranges: dict[Tensor, Range] = {}
        stats = prepared.as_chosen()
        for graph in model.graphs:
            ranges |= useful_ranges(graph, stats, plan.precision_of)
        ranges = {tensor: extremes for tensor, extremes in ranges.items() if np.isfinite(extremes).all()}
        for graph in model.entry_graphs():
            ranges |= beyond_distances(graph, ranges)
            ranges |= across_thresholds(graph, ranges)
        scales = {op: float(chosen.scale.max()) for (op, _), chosen in params.items() if RECORDS[op.kind].weights}
        feedback = [(model.graphs[graph], output, position) for graph, output, position in self._feedback]
        chooser = EncodingChooser(prepared, dtypes, ranges, scales, feedback)
        plan.encodings |= {tensor: chooser.encoding(tensor, dtype) for tensor, dtype in chooser.results.items()}
        plan.reads |= {reader: chooser.shared_encoding(reader) or FLOAT for reader in chooser.sharing_readers()}
        for op, dtype in dtypes.items():
            plan.encodings |= {tensor: chooser.encoding(tensor, dtype) for tensor in filter(is_float, op.outputs)}
            plan.reads |= {(op, position): chooser.encoding_read_by(op, position) for position in data_positions(op)}
            _plan_special_inputs(prepared, plan, op, dtype)
        for graph in model.entry_graphs():
            _plan_ports(prepared, plan, graph, chooser, ranges)
            if any(op in dtypes for op in filter(is_layer, graph.operators)) and scores_anomalies(graph):
                plan.notes.append(CLIPS_ANOMALIES)


def _weight_schemes(prepared: Prepared, plan: Plan) -> dict[Slot, WeightScheme]:
    settings = prepared.settings
    for op, decision in plan.decisions.items():
        precision, choice = decision.precision, prepared.choice_for(op)
        if precision in ("float32", "float16"):
            continue
        if not (positions := weight_positions(op) if precision in STATIC else stored_positions(op, precision)):
            continue
        wanted = choice.weights or settings.weights
        form = prepared.weight_scheme(op, precision)
        if form is None:
            decision = forced_float(f"{settings.target.title} cannot read its weights quantized")
        else:
            plan.weight_schemes |= {(op, position): form for position in positions}
            if wanted == "int4" and form.dtype != "int4" and not decision.reason:
                decision = decision._replace(reason=f"{settings.target.title} cannot read its weights as int4")
        plan.decisions[op] = decision
    return plan.weight_schemes


def _gains_by_squant(op: Operator) -> bool:
    """A transformer's dense layers read centred tokens, and would gain half a decibel for several times the work."""
    if op.kind == "FULLY_CONNECTED":
        return is_layer(op) and op.outputs[0].size == output_channels(op)
    return op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D") and is_layer(op)


def _unfit_for_their_scales(prepared: Prepared, plan: Plan) -> dict[Operator, str]:
    """A kernel that suits an input's own range may not suit the one that it shares with other tensors."""
    misfits = {}
    for op, decision in plan.decisions.items():
        if decision.precision in ("int8", "uint8") and (has_trait(op, Trait.COMPARES) or op.kind == "DIV"):
            if op.kind == "DIV" and plan.reads[op, 0].range[0] >= 0:
                continue  # only the sign of its numerator can have changed
            ranges = {op.operand(position): plan.reads[op, position].range for position in data_positions(op)}
            if reason := prepared.settings.target.value_fault(op, decision.precision, ranges.__getitem__):
                misfits[op] = reason
    return misfits


def with_room_for_biases(plan: Plan, users: Sequence[Slot], params: Quantization) -> Quantization:
    """Scales for shared weights that are coarse enough for the bias of every user."""
    for slot in users:
        if bias_slot := _integer_bias(plan, slot):
            op, position = bias_slot
            bias, dtype = op.operand(position).real(), plan.weight_schemes[slot].dtype
            params = weights.with_room_for_bias(params, bias, plan.input_scale(op), plan.precision_of(op), dtype)
            if plan.precision_of(op) == "int16":  # a bias of 32 bits leaves no multiplier so small
                lowest = _LEAST_MULTIPLIER * plan.encodings[op.outputs[0]].scale / plan.input_scale(op)
                params = params._replace(scale=np.maximum(params.scale, np.float32(lowest)))
    return params


def _integer_bias(plan: Plan, slot: Slot) -> Slot | None:
    """The bias that is added to the products of these weights, if its scale follows from theirs."""
    op, position = slot
    role = record_of(op).weights
    gates = (bias for bias, matrix in lstm.GATE_BIASES.items() if matrix == position and op.kind == lstm.KIND)
    bias = role.bias if role else next(gates, None)
    return (op, bias) if plan.precision_of(op) in STATIC and bias and op.input(bias) else None


def _plan_special_inputs(prepared: Prepared, plan: Plan, op: Operator, dtype: str) -> None:
    target = prepared.settings.target
    granularity = prepared.choice_for(op).granularity or prepared.settings.granularity
    if positions := [p for p in target.channel_constants(op, dtype, granularity) if op.operand(p).is_constant]:
        for position in positions:
            tensor, form = op.operand(position), WeightScheme(dtype, True, dtype != "uint8")
            if params := weights.weight_params(tensor, form, len(tensor.shape) - 1) if tensor.shape else None:
                plan.constants[op, position] = weights.quantized_constant(tensor, dtype, params)
    elif op.kind == "PRELU":
        narrow = dtype == "int16" and target.narrow_slopes
        plan.reads[op, 1] = Encoding.covering(
            prepared.stats.range_of(op.operand(1)) or (0, 0), "int8" if narrow else dtype, narrow
        )
    elif op.kind == "DIV":
        plan.lowest_codes[op, 1] = plan.reads[op, 1].zero_point + 1
    elif has_trait(op, Trait.NONNEGATIVE_INPUT):
        low, high = plan.reads[op, 0].range
        if low < 0 and dtype != "int16" and target.kernel_fault(Operator("MAXIMUM", [], []), dtype):
            plan.reads[op, 0] = Encoding.covering((0.0, high), dtype)  # converting saturates at zero
        elif low < 0:
            plan.lowest_codes[op, 0] = plan.reads[op, 0].zero_point
    elif op.kind == lstm.KIND:
        cell = op.operand(lstm.CELL_STATE)
        cell_encoding = Encoding("int16", lstm.cell_scale(op, max(map(abs, prepared.range_of(cell) or (0.0,)))))
        for position, encoding in (
            (lstm.OUTPUT_STATE, plan.encodings[op.outputs[0]]),
            (lstm.CELL_STATE, cell_encoding),
        ):
            plan.encodings[op.operand(position)] = plan.reads[op, position] = encoding


def _plan_ports(
    prepared: Prepared, plan: Plan, graph: Graph, chooser: EncodingChooser, ranges: dict[Tensor, Range]
) -> None:
    settings, readers = prepared.settings, graph.consumers()

    def port_encoding(tensor: Tensor, dtype: str, inner: Encoding | None) -> Encoding:
        if dtype == "float32":
            return FLOAT
        if tensor not in ranges and tensor not in prepared.given_ranges:
            plan.notes.append(f"{tensor.name} stays float32, because calibration found no finite range for it.")
            return FLOAT
        inner = inner or chooser.encoding(tensor, settings.mode)
        if {dtype, inner.dtype} == {"int8", "uint8"}:  # the same grid, so converting loses nothing
            return Encoding(dtype, inner.scale, inner.zero_point + (128 if dtype == "uint8" else -128))
        return inner if dtype == inner.dtype else chooser.encoding(tensor, dtype)

    for tensor in filter(is_float, graph.inputs):
        exact = any(plan.decisions[op].reason == WHOLE_NUMBERS or op.kind == "CAST" for op in readers[tensor])
        if exact and settings.input_type != "float32":
            plan.notes.append(f"The input {tensor.name} stays float32, because it holds whole numbers.")
        dtype = settings.input_type
        if dtype != "float32" and takes_nan(graph, tensor):
            plan.notes.append(f"The input {tensor.name} stays float32, because NaN marks its missing values.")
            dtype = "float32"
        elif not settings.input_type_given:
            dtype = default_input_type(tensor, dtype, readers[tensor], plan.decisions, plan.notes)
        plan.encodings[tensor] = FLOAT if exact else port_encoding(tensor, dtype, plan.encodings.get(tensor))
    producers = graph.producers()

    def output_encoding(tensor: Tensor, name: str, inner: Encoding | None) -> Encoding:
        decision = plan.decisions.get(producers[tensor]) if tensor in producers else None
        if settings.output_type_given or not decision or decision.reason not in (UNLIKE, INDICES, DISTANCE):
            return port_encoding(tensor, settings.output_type, inner)
        if settings.output_type != "float32":
            can_split = decision.reason == UNLIKE and not settings.split_outputs
            remedy = f" --split-outputs makes one {settings.output_type} output of each." * can_split
            plan.notes.append(f"The output {name} is float32, because {decision.reason}.{remedy}")
        return FLOAT

    for position, tensor in enumerate(graph.outputs):
        if tensor in plan.split:
            for at, part in enumerate(producers[tensor].operands):
                name = part_name(tensor.name, at)
                plan.reads[producers[tensor], at] = output_encoding(part, name, plan.encodings.get(part))
        elif is_float(tensor):
            plan.reads[graph, position] = output_encoding(tensor, tensor.name, plan.reads.get((graph, position)))
