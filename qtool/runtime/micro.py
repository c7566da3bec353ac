"""Runs a Model on TFLite Micro's own interpreter."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

from qtool import formats
from qtool.errors import RunError
from qtool.model import Array, Model
from qtool.runtime.litert import to_real, to_stored

_LARGEST_ARENA = (1 << 31) - 1


class MicroSession:
    """Runs the first graph. Without `arena_bytes` the arena is far larger than needed."""

    def __init__(self, model: Model, arena_bytes: int | None = None) -> None:
        from tflite_micro import runtime

        self.graph, self._shown_path = model.graphs[0], model.path
        self._has_variables = any(tensor.is_variable for tensor in self.graph.tensors)
        file = io.BytesIO()
        formats.write(Model(model.graphs, path=model.path), file, "tflite")
        # Pages that the interpreter never touches cost nothing.
        ample = min((1 << 20) + sum(1024 + 16 * tensor.size for tensor in model.tensors()), _LARGEST_ARENA)
        try:
            self._interpreter: Any = runtime.Interpreter.from_bytes(file.getvalue(), arena_size=arena_bytes or ample)
        except (RuntimeError, ValueError) as error:
            raise self._failure("load", error) from None

    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]:
        """The outputs, as real values. `reset` clears variable tensors, as an LSTM's state."""
        try:
            if reset and self._has_variables:  # resource variables otherwise last as they do on LiteRT
                self._interpreter.reset()
            for position, (tensor, values) in enumerate(zip(self.graph.inputs, sample, strict=True)):
                self._interpreter.set_input(to_stored(tensor, values), position)
            self._interpreter.invoke()
            return [to_real(tensor, self._interpreter.get_output(i)) for i, tensor in enumerate(self.graph.outputs)]
        except (RuntimeError, ValueError) as error:
            raise self._failure("run", error) from None

    def _failure(self, action: str, error: Exception) -> RunError:
        cause = f"TFLite Micro cannot {action} it: {error}"
        return RunError(self._shown_path, cause, "Run `qtool check --target tflite-micro` on it to see why.")
