"""Outputs that measure how far a sample lies from something, as an anomaly detector's do.

Calibration sees normal samples, and an alarm's threshold lies above them all. So no measurement shows what clips.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from qtool.model import Graph, Operator, Tensor
from qtool.operators import Range, Trait, has_trait
from qtool.transforms.canonicalize.fuse import scalar_step
from qtool.transforms.cut import needed_for
from qtool.transforms.editing import float_activations, takes_magnitude
from qtool.transforms.joins import head_of
from qtool.transforms.useful_ranges import hull, keeps_values

DISTANCE = "it measures a distance, such as an anomaly score, which must be able to exceed all that calibration saw"
CLIPS_ANOMALIES = (
    "This looks like an anomaly detector. Its integer layers clip what lies beyond the calibration data, so large "
    "scores come out lower, which these figures do not show. Calibrate on some anomalies, or set the threshold anew."
)
_ROOM = 4  # two bits


def distance_operators(graph: Graph) -> list[Operator]:
    """With those that bring an input to them without a layer, which must not clip it on the way."""
    return [op for steps in _distances(graph) for op in [*_scalings(graph, steps), *steps]]


def scores_anomalies(graph: Graph) -> bool:
    """One sample gets one distance. One between two inputs, or to several prototypes, is calibrated as usual."""
    return len(graph.inputs) == 1 and any(steps[-1].outputs[0].size == 1 for steps in _distances(graph))


def beyond_distances(graph: Graph, ranges: Mapping[Tensor, Range]) -> dict[Tensor, Range]:
    """Wider ranges from each sum on, for where those are integers. They reach past a subtracted threshold."""
    grown: dict[Tensor, Range] = {}
    lines: dict[Tensor, tuple[Tensor, float, float]] = {}  # each as a factor and an offset of one that has grown
    for op in dict.fromkeys(op for steps in _distances(graph) for op in steps if op.outputs[0] in ranges):
        result, step = op.outputs[0], scalar_step(op)
        if step and step[0] in lines and step[1]:
            source, factor, offset = lines[step[0]]
            _, factor, offset = lines[result] = source, step[1] * factor, step[1] * offset + step[2]
            grown[source] = hull(grown[source], (-2 * offset / factor,) * 2)
        elif has_trait(op, Trait.SUMMARIZES) or not lines.keys().isdisjoint(op.operands):
            low, high = seen = ranges[result]
            grown[result], lines[result] = hull(seen, (_ROOM * low, _ROOM * high)), (result, 1, 0)
    ends = {key: [factor * end + offset for end in grown[source]] for key, (source, factor, offset) in lines.items()}
    return {tensor: (min(each), max(each)) for tensor, each in ends.items()}


def _distances(graph: Graph) -> Iterator[list[Operator]]:
    """For each output that follows only from summed squares or magnitudes, the steps since the last layers."""
    head = head_of(graph)
    if len(head) == len(graph.operators) or not any(has_trait(op, Trait.SUMMARIZES) for op in head):
        return
    producers = graph.producers()
    in_head = {op.outputs[0]: op for op in head if float_activations(op) and op.outputs and op.kind != "SOFTMAX"}
    for output in graph.outputs:
        steps, reached = set[Operator](), [(output, False)]  # each with whether a sum comes after it
        for tensor, is_summed in reached:
            if not (op := in_head.get(tensor)) or tensor.dtype != "float32":
                break
            if _measures(op, producers):
                ahead = _since_last_join(op, in_head)
                subtracts = any(each.kind in ("SUB", "SQUARED_DIFFERENCE") for each in ahead)
                if not (is_summed and (subtracts or len(graph.outputs) == 1)):  # or it is an embedding's length
                    break
                steps.update(ahead)
            else:
                steps.add(op)
                sums = is_summed or has_trait(op, Trait.SUMMARIZES)
                sources = ((source, sums) for source in float_activations(op))
                reached += [each for each in sources if each not in reached]
        else:
            yield [op for op in head if op in steps]


def _since_last_join(last: Operator, producers: Mapping[Tensor, Operator]) -> list[Operator]:
    found = [last]
    while len(sources := float_activations(found[-1])) == 1 and (op := producers.get(sources.pop())):
        found.append(op)
    return found


def _measures(op: Operator, producers: Mapping[Tensor, Operator]) -> bool:
    """A Mahalanobis distance multiplies a vector with a linear map of itself."""
    maps = (each for each in map(producers.get, op.operands) if each and each.kind == "FULLY_CONNECTED")
    is_quadratic = op.kind == "MUL" and any(m.activation == "NONE" and m.operand(0) in op.operands for m in maps)
    return is_quadratic or op.kind == "SQUARED_DIFFERENCE" or takes_magnitude(op)


def _scalings(graph: Graph, steps: list[Operator]) -> list[Operator]:
    plain = set(graph.inputs)
    for op in graph.operators:
        if (keeps_values(op) or has_trait(op, Trait.ARITHMETIC)) and (read := float_activations(op)) and read <= plain:
            plain.update(op.outputs)
    sources = needed_for(graph, [tensor for op in steps for tensor in op.operands if tensor in plain])
    return [op for op in sources if plain.intersection(op.outputs)]
