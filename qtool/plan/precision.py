"""Decides each operator's precision, and gives the reason where it is not the one asked for."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Mapping

import numpy as np

from qtool.errors import GateError
from qtool.model import Graph, Model, Operator, Tensor
from qtool.operators import EVERYTHING, RECORDS, Range, Trait, has_trait, record_of
from qtool.options.rules import anchor
from qtool.plan import lstm, speed
from qtool.plan.decision import Decision, forced_float
from qtool.plan.prepared import Prepared
from qtool.plan.small_layers import small_layers
from qtool.targets.modes import STATIC
from qtool.transforms.layers import is_float_constant
from qtool.transforms.missing_values import MISSING_VALUES, nan_carriers
from qtool.transforms.useful_ranges import keeps_values, useful_ranges

WHOLE_NUMBERS = "it carries whole numbers that must stay exact"
UNSEEN = "calibration never saw its values"
_FLOAT16_RANGE = (1e-4, float(np.finfo(np.float16).max))


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype == "float32"


def data_positions(op: Operator) -> list[int]:
    """The float inputs that a full-integer operator reads as activations."""
    if has_trait(op, Trait.CONTROL_FLOW | Trait.CONVERTS):
        positions: list[int] = list(range(len(op.inputs)))
    else:
        positions = [p for p in RECORDS[op.kind].data_inputs(op) if p not in weight_positions(op)]
    return [position for position in positions if (tensor := op.inputs[position]) and is_float(tensor)]


def weight_positions(op: Operator) -> list[int]:
    """The constant matrices and filters."""
    positions = RECORDS[op.kind].weight_positions if op.kind in RECORDS else ()
    return [position for position in positions if is_float_constant(op.input(position))]


def stored_positions(op: Operator, mode: str) -> list[int]:
    """The constants that a mode with float activations stores in fewer bits."""
    if mode == "float16":
        # A DEQUANTIZE costs more bytes than it saves on a few values.
        large = [p for p, tensor in enumerate(op.inputs) if tensor and is_float_constant(tensor) and tensor.size >= 128]
        return sorted({*weight_positions(op), *large})
    if op.kind in ("GATHER", "GATHER_ND"):
        return [0] if is_float_constant(op.input(0)) and len(op.operand(0).shape) > 1 else []
    return [position for position in weight_positions(op) if op.operand(position).size]


def decide(prepared: Prepared) -> dict[Operator, Decision]:
    """Operators that touch no float tensor have no precision, and are left out."""
    decisions: dict[Operator, Decision] = {}
    for graph in prepared.model.graphs:
        operators = [op for op in graph.operators if any(map(is_float, op.operands + op.outputs))]
        operators = [op for op in operators if anchor(op) not in prepared.split]  # the result will lack these
        if prepared.settings.is_static:
            decisions |= _decide_static(prepared, graph, operators)
        else:
            own = {op: _decide_weights(prepared, op) for op in operators}
            decisions |= own | (speed.unpacked_layers(prepared, graph, own) if prepared.settings.costs else {})
    decisions |= small_layers(prepared)
    _keep_loop_conditions(prepared.model, decisions)
    _align_variables(prepared.model, decisions)
    return decisions


def _decide_weights(prepared: Prepared, op: Operator) -> Decision:
    settings, choice = prepared.settings, prepared.choice_for(op)
    constants = [op.operand(position) for position in stored_positions(op, settings.mode)]
    if not constants:
        return Decision("float32")
    if choice.precision and choice.precision != settings.mode:
        return Decision(choice.precision, choice.reason, measured=choice.measured, for_speed=choice.for_speed)
    for tensor in constants:
        peak = max(map(abs, prepared.stats.range_of(tensor) or (0,))) if settings.mode == "float16" else 0
        if peak and not _FLOAT16_RANGE[0] <= peak <= _FLOAT16_RANGE[1]:
            return forced_float(f"{tensor.name} reaches {peak:.3g}, which float16 cannot hold")
    if settings.mode == "float16" and "float16t" not in settings.target.accepted_forms(op, "weight-only"):
        precision = "weight-only" if settings.target.refusal(op, "dynamic") else "dynamic"
        return Decision(precision, f"{settings.target.title} cannot read its weights as float16")
    if settings.mode == "dynamic" and (reason := settings.target.why_unpacked(op)):
        return Decision("weight-only", reason)
    return Decision(settings.mode)


def _decide_static(prepared: Prepared, graph: Graph, operators: list[Operator]) -> dict[Operator, Decision]:
    mode, target = prepared.settings.mode, prepared.settings.target
    ranges = useful_ranges(graph, prepared.as_chosen(), lambda _: mode) | prepared.given_ranges
    exact, with_nan = _whole_numbers(graph), nan_carriers(graph)
    decisions = {}
    for op in operators:
        choice = prepared.choice_for(op)
        precision = choice.precision or mode
        decision = Decision(
            precision, choice.reason if precision != mode else "", measured=choice.measured, for_speed=choice.for_speed
        )
        if precision in STATIC and op in with_nan:
            decision = forced_float(MISSING_VALUES)
        elif precision in STATIC and (obstacle := _obstacle(prepared, op, precision, ranges, exact)):
            decision = forced_float(obstacle)
            if op.kind == "EMBEDDING_LOOKUP" and weight_positions(op) and not target.refusal(op, "dynamic"):
                decision = decision._replace(precision="dynamic")  # at least the table shrinks
            elif record_of(op).matrices and weight_positions(op) and not target.refusal(op, "dynamic"):
                decision = Decision("dynamic", obstacle, forced=prepared.settings.strict)  # a goal may widen it further
            elif obstacle == UNSEEN:
                decision = decision._replace(precision=_without_ranges(prepared, op))
        elif precision == "dynamic" and (not weight_positions(op) or target.refusal(op, precision)):
            decision = forced_float(f"{target.title} cannot run it in dynamic range")
        decisions[op] = decision
    if prepared.settings.costs:
        decisions |= speed.faster_precisions(prepared, graph, decisions)
    if not prepared.settings.strict:
        _keep_epsilons(graph, decisions)
        _keep_means(graph, decisions)
        takes_floats = prepared.settings.input_type == "float32" and graph in prepared.model.entry_graphs()
        _spare_round_trips(graph, decisions, graph.inputs if takes_floats else ())
    return decisions


def _without_ranges(prepared: Prepared, op: Operator) -> str:
    """What the target would give it without any data, so that its weights are small at least."""
    target = prepared.settings.target
    if not (target.mode_without_data and stored_positions(op, target.mode_without_data)):
        return "float32"
    if prepared.settings.costs and weight_positions(op):
        return speed.with_float_activations(prepared, op)
    is_dynamic = target.mode_without_data == "dynamic" and not target.refusal(op, "dynamic")
    return "dynamic" if is_dynamic else "weight-only"


def _obstacle(
    prepared: Prepared, op: Operator, precision: str, ranges: dict[Tensor, Range], exact: set[Tensor]
) -> str | None:
    def bounds(tensor: Tensor) -> Range:
        return ranges.get(tensor, EVERYTHING)

    if has_trait(op, Trait.CONVERTS):
        codes = op.operand(0) if op.kind == "DEQUANTIZE" else op.outputs[0]
        if codes.dtype != precision or codes.is_constant or not codes.quantization:
            return f"it converts {codes.dtype}"
    elif has_trait(op, Trait.CONTROL_FLOW):
        ports = (tensor for graph in op.subgraphs.values() for tensor in graph.inputs if is_float(tensor))
        if not all(tensor in prepared.stats.ranges or tensor in prepared.given_ranges for tensor in ports):
            return UNSEEN  # its scales would have to suit a graph that never ran
        if reason := prepared.settings.target.operand_fault(op, precision):
            return reason
    elif reason := prepared.settings.target.refusal(op, precision, bounds) or _misfit(op):
        return reason
    read = [op.operand(position) for position in data_positions(op)]
    reads_exactly = op.kind in ("EQUAL", "NOT_EQUAL") or keeps_values(op)  # or it would inherit the numbers' range
    if exact.intersection(op.outputs) or (reads_exactly and exact.intersection(read)):
        return WHOLE_NUMBERS
    for tensor in read + list(filter(is_float, op.outputs)):
        if tensor not in ranges:
            return UNSEEN
        if not all(map(math.isfinite, ranges[tensor])):
            return f"{tensor.name} holds NaN or infinity"
    if op.kind == "DIV" and ranges[op.operand(1)][0] < 0:
        return "its divisor can be negative, and the integer kernel stops if it rounds to zero"
    return None


def _misfit(op: Operator) -> str | None:
    """What the planner cannot express, on any target."""
    role = RECORDS[op.kind].weights
    if role and role.position not in RECORDS[op.kind].data_inputs(op):
        operands = [op.input(role.position), op.input(role.bias)]
        if not all(tensor is None or is_float_constant(tensor) for tensor in operands):
            return "its weights or bias are computed at run time"
    if role and RECORDS[op.kind].data and not (data_positions(op) and is_float(op.outputs[0])):
        return "its input or output is not float"
    if op.kind == "PRELU" and not is_float_constant(op.input(1)):
        return "its slopes are computed at run time"
    return lstm.misfit(op) if op.kind == lstm.KIND else None


def _whole_numbers(graph: Graph) -> set[Tensor]:
    """Float tensors on their way to a cast to integers, such as token numbers."""
    exact: set[Tensor] = set()
    for op in reversed(graph.operators):
        to_index = op.kind == "CAST" and op.outputs[0].dtype in ("int32", "int64", "uint32")
        if to_index or (
            exact.intersection(op.outputs) and (has_trait(op, Trait.KEEPS_WHOLE_NUMBERS) or keeps_values(op))
        ):
            exact.update(filter(is_float, op.operands))
    layer_outputs = {op.outputs[0] for op in graph.operators if weight_positions(op)}
    return {tensor for tensor in exact if tensor not in layer_outputs and not tensor.is_constant}


def _keep_epsilons(graph: Graph, decisions: dict[Operator, Decision]) -> None:
    """The small constant that keeps a float division finite would round to zero in an integer sum."""
    producers = graph.producers()
    for op in graph.operators:
        if (pole := record_of(op).pole) is not None and op in decisions and decisions[op].precision == "float32":
            for step in _steps_from_epsilon(op.operand(pole), producers):
                if decisions[step].precision in STATIC:
                    decisions[step] = Decision("float32", f"it keeps the input of a float {op.kind} away from zero")


def _steps_from_epsilon(tensor: Tensor, producers: dict[Tensor, Operator]) -> list[Operator]:
    """The operator that lifts a tensor off zero by a constant, and those since. Empty if there is none."""
    steps = []
    while is_float(tensor) and (step := producers.get(tensor)):
        steps.append(step)
        if step.kind in ("ADD", "MAXIMUM") and any(operand.is_constant for operand in step.operands):
            return steps
        if not (has_trait(step, Trait.REORDERS) or step.kind in ("SQRT", "TILE", "BROADCAST_TO")):
            break
        tensor = step.operand(0)
    return []


def _keep_means(graph: Graph, decisions: dict[Operator, Decision]) -> None:
    """A constant row less its own mean must be zero, since a normalization magnifies whatever is left.

    A GPU rounds to int8 in float16, where not even zero stays exact.
    """
    producers = graph.producers()
    for op, decision in decisions.items():
        if op.kind in ("SUB", "SQUARED_DIFFERENCE") and decision.precision == "float32":
            steps = [producers.get(op.operand(1))]
            while steps[-1] and has_trait(steps[-1], Trait.RESHAPES):
                steps.append(producers.get(steps[-1].operand(0)))
            if (mean := steps[-1]) and mean.kind == "MEAN" and mean.inputs[0] is op.inputs[0]:
                narrow = [step for step in steps if step and decisions[step].precision in STATIC]
                decisions |= dict.fromkeys(narrow, Decision("float32", "its mean is subtracted in float"))


def _spare_round_trips(graph: Graph, decisions: dict[Operator, Decision], float_inputs: Container[Tensor]) -> None:
    """Moving values between two float operators is not worth a QUANTIZE, its rounding and a DEQUANTIZE."""
    producers, readers = graph.producers(), graph.consumers()

    def is_wide(op: Operator | None) -> bool:
        return op in decisions and decisions[op].precision not in STATIC

    def only_moves(op: Operator) -> bool:
        return op in decisions and (has_trait(op, Trait.REORDERS | Trait.PADS) or op.kind == "SHAPE")

    ends_wide: set[Operator] = set()
    for op in reversed(graph.operators):
        if only_moves(op) and all(is_wide(reader) or reader in ends_wide for reader in readers[op.outputs[0]]):
            ends_wide.add(op)
    for op in graph.operators:
        if (op in ends_wide or op.kind == "SHAPE") and not is_wide(op):
            follows_port = op in ends_wide and op.operand(0) in float_inputs and readers[op.outputs[0]]
            if follows_port or is_wide(producers.get(op.operand(0))):
                decisions[op] = Decision("float32", "it only moves values between float operators")


def _keep_loop_conditions(model: Model, decisions: dict[Operator, Decision]) -> None:
    """A rounded time or residual would change the number of iterations, and might never reach its limit."""
    for loop in (op for op in model.operators() if op.kind == "WHILE"):
        condition, body = loop.subgraphs["cond_subgraph_index"], loop.subgraphs["body_subgraph_index"]
        testers, tested = _sources_without_weights(condition, condition.outputs)
        slots: set[int] = set()
        updaters: list[Operator] = []
        while not slots.issuperset(tested):
            slots.update(tested)
            updaters, tested = _sources_without_weights(body, [body.outputs[slot] for slot in slots])
        carriers = [loop] if any(is_float(loop.outputs[slot]) for slot in slots) else []
        for op in testers + updaters + carriers:
            if op in decisions and decisions[op].precision in STATIC:
                decisions[op] = forced_float("it decides when a loop ends")


def _sources_without_weights(graph: Graph, results: list[Tensor]) -> tuple[list[Operator], list[int]]:
    """The operators and the positions of the inputs that the results come from, as far back as any layer."""
    needed, operators = set(results), []
    for op in reversed(graph.operators):
        if needed.intersection(op.outputs) and not weight_positions(op) and op.kind != "SHAPE":
            needed.update(op.operands)
            operators.append(op)
    return operators, [position for position, tensor in enumerate(graph.inputs) if tensor in needed]


def variable_users(model: Model) -> list[list[Operator]]:
    """For each resource variable, the operators in any graph that read or assign it."""
    users: defaultdict[object, list[Operator]] = defaultdict(list)
    for graph in model.graphs:
        producers = graph.producers()
        for op in graph.operators:
            if op.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
                handle = producers.get(op.operand(0))
                options = handle.options if handle and handle.kind == "VAR_HANDLE" else None
                users[None if options is None else (options.get("container"), options.get("shared_name"))].append(op)
    # A handle that is passed to a subgraph could be any of them.
    return [[op for group in users.values() for op in group]] if None in users else list(users.values())


def _align_variables(model: Model, decisions: dict[Operator, Decision]) -> None:
    for users in variable_users(model):
        floating = [op for op in users if op in decisions]
        if len({decisions[op].precision for op in floating}) > 1:
            # The float ones keep their own reason, which a recipe needs.
            narrow = [op for op in floating if decisions[op].precision != "float32"]
            decisions |= dict.fromkeys(narrow, forced_float("another use of its variable is not quantized"))


def require_all_quantized(prepared: Prepared, decisions: Mapping[Operator, Decision]) -> None:
    forced = [(op, decision) for op, decision in decisions.items() if decision.forced]
    if forced:
        listed = [f"  {op.label} {op.name}: {decision.reason}" for op, decision in forced[:20]]
        path, mode = prepared.model.path, prepared.settings.mode
        if (target := prepared.settings.target).integer_only:
            raise GateError(
                f"--target {target.name} is all {mode}, and {len(forced)} operators in {path} cannot be.",
                *listed,
                "End the model before them with --cut-at, or choose another --target.",
            )
        raise GateError(
            f"--strict: {len(forced)} of the operators in {path} cannot be {mode}.",
            *listed,
            "Leave out --strict, allow them with --keep-float, or end the model before them with --cut-at.",
        )
