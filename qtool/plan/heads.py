"""What must stay float after a model's last layers, whatever the effort: no measurement is needed to know it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set

from qtool.model import Graph, Operator, Tensor
from qtool.operators import Range, Trait, has_trait, record_of
from qtool.options.rules import Choice
from qtool.options.settings import Settings
from qtool.plan.distances import DISTANCE, distance_operators
from qtool.transforms.joins import head_of, unlike_joins
from qtool.transforms.masked_outputs import masked_outputs
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import hull, keeps_values

UNLIKE = "it holds quantities in unlike units, which one scale would not suit"
INDICES = "it holds classes or positions, which must stay whole numbers"
TIES = "it finds the peaks of a map, where rounded neighbours would tie"
MASK = "it masks logits with a huge number, whose scale would round all the others to zero"
_CLEAR_LOGIT = 2.2  # a probability of 0.9


def head_choices(graph: Graph, settings: Settings, stats: Statistics) -> dict[Tensor, Choice]:
    target = settings.target
    if not settings.is_static or (settings.strict and not target.integer_only):
        return {}
    reasons = dict.fromkeys(_carriers(graph, unlike_joins(graph, stats, settings.mode), settings), UNLIKE)
    if target.integer_only:  # the CPU may finish what the accelerator began, but it hands nothing back
        results = {tensor for op in reasons for tensor in op.outputs}
        is_last = all(op in reasons for op in graph.operators if results.intersection(op.operands))
        return {op.outputs[0]: Choice("float32", UNLIKE) for op in reasons if is_last}
    if not target.can_convert(settings.mode, "float32"):
        return {}
    reasons = dict.fromkeys(_carriers(graph, _cast_indices(graph), settings), INDICES) | reasons
    reasons |= dict.fromkeys(_peak_finders(graph), TIES)
    if settings.allows_float and not _has_narrow_outputs(settings):
        reasons |= dict.fromkeys(distance_operators(graph), DISTANCE)
    if keeps_masks(settings):
        reasons |= dict.fromkeys(
            _carriers(graph, (each.masking for each in masked_outputs(graph, stats)), settings), MASK
        )
    small = "weight-only" if "weight-only" in target.modes else "float32"
    return {
        op.outputs[0]: Choice(small if record_of(op).is_layer else "float32", reason)
        for op, reason in reasons.items()
        if not target.refusal(op, "float32")
    }


def keeps_masks(settings: Settings) -> bool:
    """Whether a masked logit can keep its huge value. Otherwise it becomes the lowest code, well below the others."""
    return settings.output_type == "float32" and settings.allows_float


def across_thresholds(graph: Graph, ranges: Mapping[Tensor, Range]) -> dict[Tensor, Range]:
    """For the logits of each last sigmoid. Calibration may see a rare class never, and it must still be able to win.

    The shorter side grows to the longer one at most, which costs no more than a bit.
    """
    logits = (op.operand(0) for op in head_of(graph) if op.kind == "LOGISTIC" and op.operand(0) in ranges)
    reaches = {tensor: min(max(map(abs, ranges[tensor])), _CLEAR_LOGIT) for tensor in logits}
    return {tensor: hull(ranges[tensor], (-reach, reach)) for tensor, reach in reaches.items()}


def splittable(graph: Graph, joined: Set[Tensor]) -> list[Tensor]:
    """Those of the joined tensors that are outputs, and whose parts could each be one."""
    producers, readers, taken = graph.producers(), graph.consumers(), set(graph.outputs)
    found = []
    for tensor in graph.outputs:
        if tensor in joined and not readers[tensor] and graph.outputs.count(tensor) == 1:
            parts = producers[tensor].operands
            if len(set(parts) & producers.keys() - taken) == len(parts):
                found.append(tensor)
                taken.update(parts)
    return found


def _carriers(graph: Graph, sources: Iterable[Operator], settings: Settings) -> list[Operator]:
    """The operators through which the values of these reach an output or a suppression, at most scaled and shifted."""
    found, carried = set(sources), set[Tensor]()
    for op in graph.operators:
        carries = (keeps_values(op) and op.outputs and op.kind != "TOPK_V2") or has_trait(op, Trait.ARITHMETIC)
        if op in found or (carries and carried.intersection(op.operands)):
            found.add(op)
            carried.update(tensor for tensor in op.outputs if tensor.dtype == "float32")
    wanted = set() if _has_narrow_outputs(settings) else set(graph.outputs)
    carriers = []
    for op in reversed(graph.operators):
        if op.kind.startswith("NON_MAX_SUPPRESSION"):  # exporters move the boxes of each class far apart for it
            wanted.update(op.operands)
        elif op in found and wanted.intersection(op.outputs):
            wanted.update(op.operands)
            carriers.append(op)
    return [op for op in carriers if op.kind != "CAST"]


def _has_narrow_outputs(settings: Settings) -> bool:
    return settings.output_type_given and settings.output_type in ("int8", "uint8") and not settings.split_outputs


def _cast_indices(graph: Graph) -> Iterator[Operator]:
    """Each cast to float of what an argmax, a top-k or the like found."""
    indices: set[Tensor] = set()
    for op in head_of(graph):
        if op.kind == "CAST" and op.outputs[0].dtype == "float32" and op.operand(0) in indices:
            yield op
        elif op.kind != "SHAPE" and any(t in indices or t.dtype == "float32" for t in op.operands):
            indices.update(tensor for tensor in op.outputs if tensor.dtype in ("int32", "int64"))


def _peak_finders(graph: Graph) -> Iterator[Operator]:
    """Each comparison of a map with its own max pool, and what leads to it from the last layer on."""
    producers = graph.producers()

    def unmoved(tensor: Tensor) -> Tensor:
        while (op := producers.get(tensor)) and has_trait(op, Trait.REORDERS | Trait.PADS):
            tensor = op.operand(0)
        return tensor

    for op in graph.operators:
        if has_trait(op, Trait.COMPARES) or op.kind == "SUB":
            for pooled, plain in (op.operands, op.operands[::-1]):
                pool = producers.get(unmoved(pooled))
                if pool and pool.kind == "MAX_POOL_2D" and unmoved(pool.operand(0)) is unmoved(plain):
                    yield from _from_last_layers(op, producers) if _is_compared(op, graph) else ()


def _is_compared(op: Operator, graph: Graph) -> bool:
    """TensorFlow's CenterNet tests whether the difference is next to zero."""
    readers = graph.consumers()
    while op.kind in ("SUB", "ABS") and len(readers[op.outputs[0]]) == 1:
        op = readers[op.outputs[0]][0]
    return has_trait(op, Trait.COMPARES)


def _from_last_layers(last: Operator, producers: Mapping[Tensor, Operator]) -> list[Operator]:
    found = [last]
    for op in found:
        sources = () if record_of(op).weight_positions else dict.fromkeys(map(producers.get, op.operands))
        found += [source for source in sources if source and source not in found]
    return found
