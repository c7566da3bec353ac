"""Runs a Model on onert's CPU backend."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from qtool.errors import RunError
from qtool.formats.files import scratch_file
from qtool.model import Array, Model, Tensor
from qtool.runtime.litert import to_real, to_stored


class OnertSession:
    """Runs the first graph. `file` holds the model, under its format's extension."""

    def __init__(self, model: Model, file: Path | None = None) -> None:
        # The package's own `infer` cannot take uint8, so this drives the session that it wraps.
        from onert.native import libnnfw_api_pybind as native

        self.graph, self._shown_path = model.graphs[0], model.path
        self._errors = (native.exception.OnertError, RuntimeError, ValueError, TypeError)
        bare = Model(model.graphs, format=model.format, path=model.path)
        with nullcontext(file) if file else scratch_file(bare) as path:
            try:
                self._session: Any = native.infer.nnfw_session(str(path), "cpu")
                self._set_shapes([tensor.shape for tensor in self.graph.inputs])
                self._session.set_prepare_config(native.prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
                self._session.prepare()
            except self._errors as error:
                raise self._failure("load", error) from None

    @classmethod
    def of_file(cls, model: Model) -> OnertSession:
        return cls(model, Path(model.path))

    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]:
        """The outputs, as real values. onert runs no operator with state, so `reset` has nothing to clear."""
        # onert keeps pointers into these until it has run.
        inputs = [to_stored(tensor, values) for tensor, values in zip(self.graph.inputs, sample, strict=True)]
        try:
            self._set_shapes([values.shape for values in inputs])
            for position, values in enumerate(inputs):
                self._session.set_input(position, values)
            self._session.run()
            return [self._output(position, tensor) for position, tensor in enumerate(self.graph.outputs)]
        except self._errors as error:
            raise self._failure("run", error) from None

    def _set_shapes(self, shapes: list[tuple[int, ...]]) -> None:
        """onert takes shapes from the signatures, where a dynamic axis has no size."""
        for position, (tensor, shape) in enumerate(zip(self.graph.inputs, shapes, strict=True)):
            if -1 in tensor.declared_shape:
                info = self._session.input_tensorinfo(position)
                info.dims = list(shape)
                self._session.set_input_tensorinfo(position, info)

    def _output(self, position: int, tensor: Tensor) -> Array:
        stored = self._session.get_output(position).copy()
        # Its FULLY_CONNECTED drops leading axes, which an application that reads plain bytes never notices.
        return to_real(tensor, stored.reshape(tensor.shape) if stored.size == tensor.size else stored)

    def _failure(self, action: str, error: Exception) -> RunError:
        cause = f"onert cannot {action} it: {error}"
        return RunError(self._shown_path, cause, "Run `qtool check --target onert` on it to see why.")
