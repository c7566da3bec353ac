"""A float model in which any tensor can be overwritten as it runs.

With every tap open, each operator works on the quantized model's inputs, which sets its own error apart.
With one open, the outputs show what that one error does to them.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence

import numpy as np

from qtool.model import Array, Model, Operator, Tensor
from qtool.runtime.litert import Program, Session

_OPEN, _SHUT = np.array(True), np.array(False)


def with_taps(model: Model, graph_index: int, tensors: list[Tensor]) -> tuple[Model, list[Tensor]]:
    """The model with two more inputs for each tensor, a switch and a value, and what each held before its tap."""
    tapped, twins = model.copy_with_twins()
    graph = tapped.graphs[graph_index]
    ahead = [twins[tensor] for tensor in tensors]
    behind = {tensor: tensor.replace() for tensor in ahead}
    # Given a scalar condition, SELECT is a plain copy. Arithmetic would lose small values beside a huge mask.
    taps = {
        tensor: Operator("SELECT", [Tensor("open", (), "bool"), tensor.replace(), tensor], [behind[tensor]])
        for tensor in ahead
    }
    operators = [taps[tensor] for tensor in graph.inputs if tensor in taps]
    for op in graph.operators:
        op.inputs = [tensor and behind.get(tensor, tensor) for tensor in op.inputs]
        operators += [op, *(taps[tensor] for tensor in op.outputs if tensor in taps)]
    graph.operators = operators
    graph.inputs += [tensor for tap in taps.values() for tensor in tap.operands[:2]]
    graph.outputs = [behind.get(tensor, tensor) for tensor in graph.outputs]
    graph.list_new_tensors()
    return tapped, ahead


class Sessions:
    """Hands out a session that is in its initial state. Only a new one has unused resource variables."""

    def __init__(self, program: Program, graph_index: int, kernels: str = "default") -> None:
        self._start = functools.partial(program.session, graph_index, kernels, keep_tensors=True)
        self._has_resources = any(op.kind == "VAR_HANDLE" for op in program.model.operators())
        self._session: Session | None = None

    def fresh(self) -> Session:
        if self._session is None or self._has_resources:
            self._session = self._start()
        return self._session


class Overwriting:
    """Runs a tapped model. `steps` gives each step's value for every tap, which sets the shape even if it is shut."""

    def __init__(self, session: Session, steps: Sequence[Sequence[Array]], open_taps: Container[int]) -> None:
        self._session, self._steps, self._open = session, iter(steps), open_taps

    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]:
        inputs = list(sample)
        for tap, values in enumerate(next(self._steps)):
            inputs += [_OPEN if tap in self._open else _SHUT, values]
        return self._session.run(inputs, reset)
