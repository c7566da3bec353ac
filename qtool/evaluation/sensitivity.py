"""Measures what a change to a tensor does to the outputs, by overwriting it as the float model runs.

Overwrite one tensor, and the outputs show the effect of that one error. Overwrite all with the quantized model's
values, and each operator's result shows its own error apart from those before it.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence

import numpy as np

from qtool.model import Array, Model, Operator, Tensor
from qtool.runtime.litert import Program, Session

_ON, _OFF = np.array(True), np.array(False)


class SensitivityProbe:
    """A copy of the model with two more inputs for each of the tensors: a switch, and a value to overwrite it with."""

    def __init__(self, model: Model, graph_index: int, tensors: Sequence[Tensor]) -> None:
        copy, tensor_map = model.copy_with_tensor_map()
        graph = copy.graphs[graph_index]
        self.computed = [tensor_map[tensor] for tensor in tensors]  # what each holds before it is overwritten
        used = {tensor: tensor.replace() for tensor in self.computed}
        # Given a scalar condition, SELECT is a plain copy. Arithmetic would lose small values beside a huge mask.
        switches = {
            tensor: Operator("SELECT", [Tensor("switch", (), "bool"), tensor.replace(), tensor], [used[tensor]])
            for tensor in self.computed
        }
        operators = [switches[tensor] for tensor in graph.inputs if tensor in switches]
        for op in graph.operators:
            op.inputs = [tensor and used.get(tensor, tensor) for tensor in op.inputs]
            operators += [op, *(switches[tensor] for tensor in op.outputs if tensor in switches)]
        graph.operators = operators
        graph.inputs += [tensor for switch in switches.values() for tensor in switch.operands[:2]]
        graph.outputs = [used.get(tensor, tensor) for tensor in graph.outputs]
        graph.list_new_tensors()
        self.program = Program(copy)


class Overwriting:
    """Runs a session of a probe's program, and overwrites the tensors at the `chosen` positions.

    `steps` gives each run a value for every one of the probe's tensors, which sets its shape even if it is not chosen.
    """

    def __init__(self, session: Session, steps: Sequence[Sequence[Array]], chosen: Container[int]) -> None:
        self._session, self._steps, self._chosen = session, iter(steps), chosen

    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]:
        inputs = list(sample)
        for position, values in enumerate(next(self._steps)):
            inputs += [_ON if position in self._chosen else _OFF, values]
        return self._session.run(inputs, reset)


class Sessions:
    """Hands out a session that is in its initial state. Only a new one has unused resource variables."""

    def __init__(self, program: Program, graph_index: int, kernels: str = "default", keep_tensors: bool = True) -> None:
        self._start = functools.partial(program.session, graph_index, kernels, keep_tensors)
        self._has_resources = any(op.kind == "VAR_HANDLE" for op in program.model.operators())
        self.latest: Session | None = None

    def fresh(self) -> Session:
        if self.latest is None or self._has_resources:
            self.latest = self._start()
        return self.latest
