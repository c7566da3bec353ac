"""Runs a Model on TFLite Micro's own interpreter."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qtool import formats
from qtool.errors import RunError
from qtool.model import Array, Model
from qtool.runtime.litert import to_real, to_stored

_LARGEST_ARENA = (1 << 31) - 1


class MicroSession:
    """Runs the first graph. Without `arena_bytes` the arena is far larger than needed. `file` holds the model."""

    def __init__(self, model: Model, arena_bytes: int | None = None, file: Path | None = None) -> None:
        from tflite_micro import runtime

        self.graph, self._shown_path = model.graphs[0], model.path
        self._has_variables = any(tensor.is_variable for tensor in self.graph.tensors)
        content = file.read_bytes() if file and model.format == "tflite" else _as_tflite(model)
        # Pages that the interpreter never touches cost nothing.
        ample = min((1 << 20) + sum(1024 + 16 * tensor.size for tensor in model.tensors()), _LARGEST_ARENA)
        try:
            self._interpreter: Any = runtime.Interpreter.from_bytes(content, arena_size=arena_bytes or ample)
        except (RuntimeError, ValueError) as error:
            raise self._failure("load", error) from None

    @classmethod
    def of_file(cls, model: Model) -> MicroSession:
        return cls(model, file=Path(model.path))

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


def _as_tflite(model: Model) -> bytes:
    formats.write(Model(model.graphs, path=model.path), content := io.BytesIO(), "tflite")
    return content.getvalue()
