"""What each layer should compute: the float model's results, ahead of their activations, at the chosen positions.

They do not depend on the fit, so one run of each sample finds those of many layers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from qtool.model import Array, Graph, Model, Operator, Tensor, constant
from qtool.operators import Trait, has_trait
from qtool.transforms import layers
from qtool.workloads.executor import Calls, Dataflow, LayerwiseExecutor, Picker, Values
from qtool.workloads.hessians import patches
from qtool.workloads.hessians.rows import RowChoice

# In the results of the layers that are run at once, and in the rows that are kept of them. It trades memory against
# the number of times that a large model's samples are picked up again.
_VALUES_AT_ONCE = 1 << 24


class ReferenceOutput(NamedTuple):
    """For one layer and one sample."""

    all_positions: int
    positions: Array
    # [positions, outputs], with the bias; or the inputs, where `keeps_inputs` says so. With None, the layer is only to
    # do what its float weights would do to the input that it gets.
    values: Array | None


def keeps_inputs(op: Operator) -> bool:
    """Whether the layer's inputs stand in for its results, which would take far more memory, as a vocabulary's do."""
    groups, outputs, columns = patches.grouped_shape(op)
    strides = op.options.get("stride_h", 1), op.options.get("stride_w", 1)
    is_pointwise = (
        op.kind in ("FULLY_CONNECTED", "CONV_2D") and columns == patches.pixel_width(op) and strides == (1, 1)
    )
    return is_pointwise and groups == 1 and outputs > 2 * columns


def reference_outputs(
    model: Model,
    graph: Graph,
    seeds: dict[Tensor, list[Array]],
    choose_rows: Callable[[Operator], RowChoice],
    threads: int,
    ops: Sequence[Operator],
) -> Iterator[list[ReferenceOutput]]:
    """For each of the layers in turn."""
    spelled = {op: [op] for op in graph.operators}
    for op in ops:
        spelled[op] = (_after_a_copy if keeps_inputs(op) else _unfused)(op)
    flow = Dataflow([Calls(replace(graph, operators=[each for op in spelled for each in spelled[op]]))])
    results = {op: spelled[op][0].outputs[0] for op in ops}
    executor = LayerwiseExecutor(model, flow, seeds, results.values(), threads)
    pickers: dict[Tensor, Picker] = {}
    values = 0
    for op in ops:
        choice, width = choose_rows(op), patches.pixel_width(op) if keeps_inputs(op) else layers.output_channels(op)
        pickers[results[op]] = partial(_picked, choice, width)
        values += max(results[op].size, choice.rows * width)
        if values >= _VALUES_AT_ONCE or op is ops[-1]:
            found = executor.pick(pickers)
            yield from (found.pop(0) for _ in pickers)
            pickers, values = {}, 0


def positions_alone(op: Operator, inputs: Values, choice: RowChoice) -> list[ReferenceOutput]:
    counts = {shape: len(patches.taps(op, shape)) for shape in {values.shape for values in inputs}}
    each = (counts[values.shape] for values in inputs)
    return [ReferenceOutput(count, choice.positions(sample, count), None) for sample, count in enumerate(each)]


def _picked(choice: RowChoice, width: int, sample: int, results: Array) -> ReferenceOutput:
    rows = results.reshape(-1, width)
    positions = choice.positions(sample, len(rows))
    return ReferenceOutput(len(rows), positions, rows.take(positions, axis=0))


def _after_a_copy(op: Operator) -> list[Operator]:
    source = layers.input_of(op)
    return [Operator("ADD", [source, constant("zero", 0, "float32")], [source.replace(is_variable=False)]), op]


def _unfused(op: Operator) -> list[Operator]:
    if not has_trait(op.activation, Trait.FUSIBLE):  # LiteRT's layers ignore any other, such as a TANH
        return [op]
    result = op.outputs[0].replace()
    bare = op.replace(outputs=[result], options=op.options | {"fused_activation_function": "NONE"})
    return [bare, Operator(op.activation, [result], op.outputs)]
