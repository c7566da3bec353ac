"""Chooses which regions of a graph leave integer activations, so that the whole runs fastest.

Each operator has a cost in integers and a cost with float activations, and each tensor between the two sides costs a
conversion. The split with the least total is a minimum cut.
"""

from __future__ import annotations

from collections.abc import Mapping

from qtool.model import Graph, Operator, Tensor
from qtool.numerics.min_cut import cheapest_split, saving
from qtool.operators import Trait, has_trait, record_of
from qtool.plan.decision import Decision
from qtool.plan.distances import scores_anomalies
from qtool.plan.prepared import Prepared
from qtool.targets.costs import Costs, Kernel, is_noticeable
from qtool.targets.cpus import GENERIC
from qtool.targets.modes import STATIC
from qtool.targets.xnnpack import XNNPACK
from qtool.transforms.layers import conv_groups, is_float_constant
from qtool.transforms.legalize.channel_scales import pointwise_as_dense

# A share of a region's time that is within the costs' own error. Float activations win such a tie, being more accurate.
_NEAR_TIE = 0.15


def kernel_for(prepared: Prepared, op: Operator, precision: str) -> Kernel:
    weights = prepared.weight_scheme(op, precision) if precision != "float32" and _has_weights(op) else None
    return prepared.settings.target.planned_kernel(op, precision, weights)


def seconds_on_litert(decisions: Mapping[Operator, Decision]) -> float:
    """About what one sample takes, for bounding a search. It is counted, so every machine stops alike."""
    return 1e-9 * sum(XNNPACK.nanoseconds(Kernel(op, decision.precision)) for op, decision in decisions.items())


def is_worth_timing(prepared: Prepared, seconds: float) -> bool:
    return is_noticeable(1e9 * seconds, 0, prepared.model.graphs[0])


def with_float_activations(prepared: Prepared, op: Operator) -> str:
    """The fastest such precision that keeps its weights small."""
    target = prepared.settings.target
    costs = target.costs  # a goal asks this even where integers are preferred
    assert costs is not None
    if not _has_weights(op):
        return "float32"
    if target.refusal(op, "dynamic") or costs.ends_float16(Kernel(op, "dynamic")):
        return "weight-only"
    if op.kind == "DEPTHWISE_CONV_2D" and op.outputs[0].shape[1:3] == (1, 1):
        return "weight-only"  # it takes no time, and dynamic range would give its uneven channels one scale
    if op in prepared.layers_too_small_to_unpack:
        return "dynamic"
    return "weight-only" if _gain_of_unpacking(prepared, op, costs) > 0 else "dynamic"


def _gain_of_unpacking(prepared: Prepared, op: Operator, costs: Costs) -> float:
    """Over dynamic range, in nanoseconds. In both forms, a grouped 1x1 CONV_2D is written as one for each group."""
    groups = conv_groups(op) if op.kind == "CONV_2D" and op.operand(1).shape[1:3] == (1, 1) else 1
    kernels = [kernel_for(prepared, op, each) for each in ("dynamic", "weight-only")]
    if groups > 1:
        x, y = (t.replace(shape=(*t.shape[:-1], t.shape[-1] // groups)) for t in (op.operand(0), op.outputs[0]))
        weights = op.operand(1).replace(shape=(y.shape[-1], 1, 1, x.shape[-1]))
        kernels = [kernel._replace(op=op.replace(inputs=[x, weights], outputs=[y])) for kernel in kernels]
    dynamic, unpacked = map(costs.nanoseconds, kernels)
    return groups * (dynamic - unpacked)


def may_leave_integers(prepared: Prepared, op: Operator) -> bool:
    """Not what the user chose, what shares codes with a variable, or what would then store a table in float."""
    if prepared.choice_for(op).precision or has_trait(op, Trait.STATEFUL | Trait.CONVERTS):
        return False
    if any(tensor in prepared.given_ranges for tensor in op.outputs + op.operands):
        return False
    if _has_weights(op):
        return not prepared.settings.keeps_layers
    return not reads_table(op)


def reads_table(op: Operator) -> bool:
    return has_trait(op, Trait.CUTS) and is_float_constant(op.input(0))


def faster_precisions(
    prepared: Prepared, graph: Graph, decisions: Mapping[Operator, Decision]
) -> dict[Operator, Decision]:
    """For those of the integer operators that the fastest split leaves out; nothing if that gains little."""
    settings, costs = prepared.settings, prepared.settings.costs
    assert costs is not None
    free = [op for op in decisions if decisions[op].precision in STATIC and may_leave_integers(prepared, op)]
    free = [op for op in free if not op.subgraphs]  # what its ports cost lies in other graphs
    if not free:
        return {}
    if settings.may_widen_layers and scores_anomalies(graph):
        unusual = "an anomaly takes values beyond those that calibration saw, which integers would clip"
        return {op: Decision(with_float_activations(prepared, op), unusual, for_speed=True) for op in free}
    now = {op: kernel_for(prepared, op, decision.precision) for op, decision in decisions.items()}
    times = {op: costs.nanoseconds(kernel) for op, kernel in now.items()}
    wide = {op: kernel_for(prepared, op, with_float_activations(prepared, op)) for op in free}
    gains = {op: times[op] - costs.nanoseconds(wide[op]) for op in free}
    # Only slow kernels, and the conversions around operators that are wide already, are worth leaving integers for.
    islands = [tensor for op in now if now[op].precision not in STATIC for tensor in op.outputs + op.operands[:1]]
    if costs.cpu != GENERIC:  # those at the ports too, or integers could stay where they are slower than float
        islands += graph.inputs + graph.outputs
    at_most = sum(max(gain, 0) for gain in gains.values()) + sum(
        costs.conversion(t, settings.mode) for t in islands if not t.is_constant
    )
    if not costs.is_worth_floats(at_most, sum(times.values()), graph):
        return {}

    links = [(costs.conversion(tensor, settings.mode), users) for tensor, users in _users(graph, decisions).items()]
    floats: set[Operator | str] = {op for op in now if now[op].precision not in STATIC}
    floats |= {
        port for port, dtype in (("input", settings.input_type), ("output", settings.output_type)) if dtype == "float32"
    }
    chosen = cheapest_split(gains, links, floats)
    if not costs.is_worth_floats(gain := saving(chosen, gains, links, floats), sum(times.values()), graph):
        return {}
    if is_noticeable(gain - saving(free, gains, links, floats), sum(times.values()) - gain, graph):
        chosen = cheapest_split({op: gains[op] + _NEAR_TIE * times[op] for op in free}, links, floats)
    else:
        chosen = free  # the last few integer operators would cost accuracy, and gain next to nothing

    def reason(op: Operator) -> str:
        if gains[op] > 0 and not costs.is_delegated(now[op]):
            return f"{costs.delegate} does not take it in {now[op].precision}, and float is faster"
        return "it is as fast with float activations, which saves conversions"

    return {op: Decision(wide[op].precision, reason(op), for_speed=True) for op in chosen}


def unpacked_layers(
    prepared: Prepared, graph: Graph, decisions: Mapping[Operator, Decision]
) -> dict[Operator, Decision]:
    """In dynamic range: the layers that are faster in float, with their small weights unpacked as the model loads.

    However little that gains, a DEPTHWISE_CONV_2D is among them, since it is also more accurate so.
    """
    costs = prepared.settings.costs
    assert costs is not None
    times = {op: costs.nanoseconds(kernel_for(prepared, op, decision.precision)) for op, decision in decisions.items()}
    slow = [
        op
        for op in decisions
        if decisions[op].precision == "dynamic" and with_float_activations(prepared, op) == "weight-only"
    ]
    if prepared.settings.weights == "int4" and any(op.kind == "FULLY_CONNECTED" for op in decisions):
        slow = [op for op in slow if not pointwise_as_dense(op)]  # it will be written so, which the delegate takes
    gain = sum(_gain_of_unpacking(prepared, op, costs) for op in slow)
    decision = Decision("weight-only", "its dynamic range kernel is slower than the float one", for_speed=True)
    is_worth_it = costs.is_worth_floats(gain, sum(times.values()), graph)
    return {op: decision for op in slow if is_worth_it or op.kind == "DEPTHWISE_CONV_2D"}


def _has_weights(op: Operator) -> bool:
    return any(is_float_constant(op.input(position)) for position in record_of(op).weight_positions)


def _users(graph: Graph, decisions: Mapping[Operator, Decision]) -> dict[Tensor, list[Operator | str]]:
    """What writes or reads each float activation."""
    users: dict[Tensor, list[Operator | str]] = {tensor: ["input"] for tensor in graph.inputs}
    for op in decisions:
        for tensor in op.operands + op.outputs:
            users.setdefault(tensor, []).append(op)
    for tensor in graph.outputs:
        users.setdefault(tensor, []).append("output")
    return {tensor: ops for tensor, ops in users.items() if tensor.dtype == "float32" and not tensor.is_constant}
