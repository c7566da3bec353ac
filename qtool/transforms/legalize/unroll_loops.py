"""Writes out a loop of a fixed number of steps, for a target that cannot run it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from qtool.model import Graph, Model, Operator, Tensor, constant
from qtool.transforms.canonicalize.infer_shapes import Fact, Inference, Probe
from qtool.transforms.editing import drop_uncalled_graphs, has_fixed_shape, integers, replace_operators, reshape
from qtool.transforms.statistics import Statistics

# Each takes about 200 bytes of the file, which is already more than most microcontrollers hold.
_MAX_OPERATORS = 20_000


def unroll_loops(
    model: Model, stats: Statistics, runs: Callable[[Operator], bool], probe: Probe
) -> dict[Tensor, Tensor]:
    """Those that the target cannot run as they are. Returns, for each new tensor, the one that it is a step of."""
    sources: dict[Tensor, Tensor] = {}
    unrolled = False
    for graph in reversed(model.graphs):  # callees stand after their callers
        for loop in [op for op in graph.operators if op.kind == "WHILE"]:
            body = loop.subgraphs["body_subgraph_index"]
            if runs(loop) and all(runs(op) for op in body.operators if op.kind == "DYNAMIC_UPDATE_SLICE"):
                continue
            if iterations := _iterations(loop, probe):
                replace_operators(graph, {loop: _written_out(loop, iterations, stats, sources)})
                _join_updates(graph)
                unrolled = True
    if unrolled:
        drop_uncalled_graphs(model)
    return sources


def _iterations(loop: Operator, probe: Probe) -> list[Mapping[Tensor, Fact]] | None:
    """What is known in each, such as its counter. None unless constants decide when the loop ends."""
    condition, body = loop.subgraphs["cond_subgraph_index"], loop.subgraphs["body_subgraph_index"]
    if any(op.subgraphs for op in body.operators) or not all(map(has_fixed_shape, body.tensors)):
        return None
    slots = [Fact(t.shape, t.array() if t.is_constant and t.dtype != "float32" else None) for t in loop.operands]
    iterations: list[Mapping[Tensor, Fact]] = []
    while len(iterations) * len(body.operators) <= _MAX_OPERATORS:
        inference = Inference(probe)
        goes_on = inference.run(condition, slots)[0].values
        if goes_on is None or not goes_on.all():
            return None if goes_on is None else iterations
        slots = inference.run(body, slots)
        iterations.append(inference.facts)
    return None


def _written_out(
    loop: Operator, iterations: list[Mapping[Tensor, Fact]], stats: Statistics, sources: dict[Tensor, Tensor]
) -> list[Operator]:
    body, carried, steps = loop.subgraphs["body_subgraph_index"], loop.operands, []
    for number, facts in enumerate(iterations):
        tensor_map = dict(zip(body.inputs, carried, strict=True))
        for op in body.operators:
            for tensor in op.outputs:
                name, values = f"{tensor.name}/step{number}", facts[tensor].values
                tensor_map[tensor] = (
                    tensor.replace(name=name, origin=None) if values is None else constant(name, values, tensor.dtype)
                )
                sources[tensor_map[tensor]] = sources.get(tensor, tensor)
                stats.set_like(tensor, tensor_map[tensor], same_channels=True)
            if not (op.outputs and tensor_map[op.outputs[0]].is_constant):
                inputs = [tensor and tensor_map.get(tensor, tensor) for tensor in op.inputs]
                steps.append(
                    _as_slice(op.replace(inputs=inputs, outputs=[tensor_map[tensor] for tensor in op.outputs]))
                )
        carried = [tensor_map.get(tensor, tensor) for tensor in body.outputs]
    return steps + [reshape(last, result) for last, result in zip(carried, loop.outputs, strict=True)]


def _as_slice(op: Operator) -> Operator:
    """More targets cut one step out of a sequence than gather it."""
    if op.kind != "GATHER" or op.options.get("axis") or not op.operand(1).is_constant or op.operand(1).shape:
        return op
    sequence, index = op.operand(0), int(op.operand(1).array())
    rest = sequence.shape[1:]
    bounds = {"begin": [index, *[0] * len(rest)], "end": [index + 1, *rest], "strides": [1] * len(sequence.shape)}
    vectors = [integers(f"{op.name}/{name}", values) for name, values in bounds.items()]
    return Operator("STRIDED_SLICE", [sequence, *vectors], op.outputs, {"shrink_axis_mask": 1})


def _join_updates(graph: Graph) -> None:
    """Updates that fill a buffer row by row are a concatenation."""
    rows: dict[Tensor, dict[int, Tensor]] = {}
    joins = {}
    for op in graph.operators:
        if op.kind == "DYNAMIC_UPDATE_SLICE" and op.operand(2).is_constant:
            (buffer, row, start), result = op.operands, op.outputs[0]
            if row.shape == (1, *buffer.shape[1:]):
                written = rows[result] = rows.get(buffer, {}) | {int(start.array().flat[0]): row}
                if sorted(written) == list(range(buffer.shape[0])):
                    joins[op] = [Operator("CONCATENATION", [written[index] for index in sorted(written)], [result])]
    replace_operators(graph, joins)
