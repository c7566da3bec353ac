"""Small edits that several passes make to a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set

from qtool.model import Graph, Model, Operator, Tensor, constant
from qtool.operators import Trait, has_trait, required_version
from qtool.transforms.cut import needed_for

Shape = tuple[int, ...]

TO_FIRST, TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)  # the orders of the TRANSPOSEs to channels first, and to channels last


def has_fixed_shape(tensor: Tensor) -> bool:
    return -1 not in tensor.declared_shape


def has_open_length(graph: Graph) -> bool:
    """Whether an input has an open axis beside its batch, so that only the data tells how large the tensors are."""
    return any(-1 in tensor.declared_shape[1:] for tensor in graph.inputs)


def has_constant_parameters(op: Operator) -> bool:
    return all(tensor.is_constant for tensor in op.operands[1:])


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis:][1:])


def reduced_axes(op: Operator) -> list[int]:
    """Of a MEAN or the like, in rising order. Empty if they are computed, or the rank is not known."""
    rank, axes = len(op.operand(0).shape), op.operand(1)
    return sorted({axis % rank for axis in axes.array().ravel().tolist()}) if rank and axes.is_constant else []


def reduced_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def integers(name: str, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
    return constant(name, values, "int32")


def derived(tensor: Tensor, name: str, shape: Shape, dtype: str | None = None) -> Tensor:
    """A new activation of a fixed shape, which stands for nothing in the user's file."""
    return Tensor(f"{tensor.name}/{name}", shape, dtype or tensor.dtype, has_rank=True)


def reordered(shape: Shape, order: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


def permuted(tensor: Tensor, order: Sequence[int], name: str) -> Tensor:
    """A new activation for what a TRANSPOSE makes of this one."""
    return Tensor(
        f"{tensor.name}/{name}",
        reordered(tensor.shape, order),
        tensor.dtype,
        quantization=tensor.quantization,
        shape_signature=tensor.shape_signature and reordered(tensor.shape_signature, order),
        has_rank=True,
        sample_shape=tensor.sample_shape and reordered(tensor.as_sampled().shape, order),
    )


def reshape(source: Tensor, result: Tensor) -> Operator:
    return Operator("RESHAPE", [source, integers(f"{result.name}/shape", result.declared_shape)], [result])


def sole_readers(graph: Graph, keep: Set[Tensor]) -> dict[Tensor, Operator]:
    """The tensors that a rewrite may take away, each with the one operator that reads it."""
    visible = {*keep, *graph.outputs}
    return {tensor: ops[0] for tensor, ops in graph.consumers().items() if len(ops) == 1 and tensor not in visible}


def splice(graph: Graph, steps_for: Callable[[Operator], Sequence[Operator] | None]) -> None:
    """Puts each operator's steps in its place. One that gets none stays."""
    graph.operators = [step for op in graph.operators for step in steps_for(op) or [op]]
    graph.tidy()


def with_versions(steps: list[Operator]) -> list[Operator]:
    """Sets those that the operators need, as a pass must that runs after the graph is quantized."""
    for step in steps:
        step.version = required_version(step)
    return steps


def replace_operators(graph: Graph, replacements: Mapping[Operator, Sequence[Operator]]) -> None:
    """For rewrites that span several operators: those that are no longer needed go too."""
    if replacements:
        graph.operators = [step for op in graph.operators for step in replacements.get(op, [op])]
        prune(graph)


def prune(graph: Graph) -> None:
    """Drops the operators whose results nothing needs, unless they may have effects."""
    with_effects = (op for op in graph.operators if op.subgraphs or has_trait(op, Trait.STATEFUL | Trait.OPAQUE))
    graph.operators = needed_for(graph, [*graph.outputs, *(tensor for op in with_effects for tensor in op.outputs)])
    graph.tidy()


def redirect_readers(graph: Graph, substitutes: Mapping[Tensor, Tensor]) -> None:
    for op in graph.operators:
        op.inputs = [tensor and substitutes.get(tensor, tensor) for tensor in op.inputs]


def drop_uncalled_graphs(model: Model) -> None:
    called = {callee for graph in model.entry_graphs() for callee in graph.with_callees()}
    # Signatures' graphs keep their places, since calibration data refers to them by index.
    last_entry = max(map(model.graphs.index, model.entry_graphs()))
    model.graphs = [graph for index, graph in enumerate(model.graphs) if index <= last_entry or graph in called]


def separate_callees(model: Model) -> None:
    """Gives each IF and WHILE graphs of its own, so that they can be fitted to it."""
    taken: set[Graph] = set()
    for graph in model.graphs:  # the copies are visited too
        for op in graph.operators:
            for option, callee in op.subgraphs.items() if has_trait(op, Trait.CONTROL_FLOW) else ():
                if callee in taken and graph not in callee.with_callees():
                    op.subgraphs[option], *inner = Model(callee.with_callees()).copy().graphs
                    model.graphs += [op.subgraphs[option], *inner]
                taken.add(op.subgraphs[option])


def float_activations(op: Operator) -> set[Tensor]:
    """Among its operands."""
    return {tensor for tensor in op.operands if tensor.dtype == "float32" and not tensor.is_constant}


def takes_magnitude(op: Operator) -> bool:
    """As each spelling of an absolute value or a square does. For an NPU, ABS becomes a PRELU."""
    if parameter := {"POW": 2, "PRELU": -1}.get(op.kind):
        return op.operand(1).is_constant and bool((op.operand(1).real() == parameter).all())
    return op.kind in ("SQUARE", "ABS") or (op.kind == "MUL" and op.inputs[0] is op.inputs[1])
