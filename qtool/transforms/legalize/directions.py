"""Makes two one-way LSTMs of a bidirectional one, which no microcontroller runs."""

from __future__ import annotations

from qtool.model import Operator, Tensor
from qtool.transforms.editing import resized
from qtool.transforms.legalize.steps import Steps

# Each direction's weights and biases, and then its two states.
_FORWARD, _BACKWARD = (*range(1, 18), 35, 36), (*range(18, 35), 37, 38)
_SECOND_INPUT = 39
_LAYER_NORMS = [None] * 4


def each_direction(steps: Steps, op: Operator) -> list[Operator] | None:
    """The backward one reads the sequence reversed, and its result is reversed again."""
    if op.input(_SECOND_INPUT):
        return None
    x, is_time_major = op.operand(0), op.options.get("time_major", True)
    options = {name: value for name, value in op.options.items() if name != "merge_outputs"}
    options["time_major"] = is_time_major

    def one_way(sequence: Tensor, positions: tuple[int, ...], like: Tensor) -> Tensor:
        inputs = [sequence, *map(op.input, positions), *_LAYER_NORMS]
        shape = resized(x.shape, 2, op.operand(positions[-2]).shape[-1])
        return steps.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, shape, like, **options)

    def reverse(sequence: Tensor) -> Tensor:
        return steps.add(
            "REVERSE_V2", [sequence, steps.integers([0 if is_time_major else 1])], sequence.shape, sequence
        )

    halves = [one_way(x, _FORWARD, op.outputs[0]), reverse(one_way(reverse(x), _BACKWARD, op.outputs[-1]))]
    return steps.finish(*halves) if len(op.outputs) == 2 else steps.finish(steps.join(halves, 2, op.outputs[0]))
