"""Runs a Model on LiteRT, and hands back any of its tensors."""

from __future__ import annotations

import io
import os
import tempfile
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from qtool import formats
from qtool.errors import RunError
from qtool.formats.files import write_scratch
from qtool.model import Array, Graph, Model, Tensor
from qtool.model.dtypes import code_range
from qtool.operators import Trait, has_trait
from qtool.transforms.canonicalize.replace_custom import is_replaceable, replace_custom_operators

_RESOLVERS = {"default": "AUTO", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}
_OBSERVING_BYTES = 2_000_000_000
_LONG_GRAPH = 1000  # operators
_WEIGHTS_FOR_A_VALUE = 4  # so many are written in the time that keeping one value takes, over 16 samples
_IN_MEMORY_BYTES = 1 << 23  # of constants; a larger model is mapped from a file, so that it is never resident twice
_OPENS_ONLY_ASCII_PATHS = os.name == "nt"  # there LiteRT takes the bytes of a path to be in the local code page

# Guards the process-wide warning filters, which each new interpreter must change for a moment.
_creation = threading.Lock()


def to_stored(tensor: Tensor, values: Array) -> Array:
    """Values as the tensor holds them. For a quantized tensor, floats are real numbers and integers are codes."""
    if tensor.quantization and values.dtype.kind == "f" and "int" in tensor.dtype:
        scale, zero_point = tensor.quantization.spread(values.shape)
        values = np.clip(np.rint(values / scale) + zero_point, *code_range(tensor.dtype))
    return np.asarray(values, tensor.dtype)


def to_real(tensor: Tensor, stored: Array) -> Array:
    return tensor.quantization.dequantize(stored) if tensor.quantization and stored.dtype.kind in "iu" else stored


class Program:
    """A model in the form that LiteRT reads. `path` names a file that already holds exactly this model."""

    def __init__(self, model: Model, path: str | os.PathLike[str] | None = None) -> None:
        self.model = model
        self._needs_lowering = any(has_trait(op, Trait.CIRCLE_ONLY) or is_replaceable(op) for op in model.operators())
        usable = path and model.format == "tflite" and not self._needs_lowering
        # By graph, and by the tensors that it returns beside its outputs.
        self._files: dict[tuple[int, tuple[Tensor, ...]], Path | bytes] = (
            {(0, ()): Path(path)} if path and usable else {}
        )
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._scratch:
            self._scratch.cleanup()

    def session(
        self, graph_index: int = 0, kernels: str = "default", keep_tensors: bool = False, also: Sequence[Tensor] = ()
    ) -> Session:
        """`kernels` is "default" (with XNNPACK), "builtin" or "reference". Each thread needs a session of its own.

        The tensors in `also` can be read as outputs can.
        """
        with self._lock:
            if (key := (graph_index, tuple(also))) not in self._files:
                self._files[key] = self._write(*key)
        return Session(self._files[key], self.model.graphs[graph_index], kernels, keep_tensors, self.model.path)

    def observing_session(self, graph_index: int, tensors: Sequence[Tensor] | None = None) -> Session:
        """Keeps these tensors of a float model, or all, in whichever way is the quicker.

        With so many kept, XNNPACK's start-up grows as the square of the operators, and very many small ones never
        win that back. To keep only some, the model must be written out, which a few small ones do not pay for.
        """
        graph = self.model.graphs[graph_index]
        count = len(graph.operators)
        if count > _LONG_GRAPH and sum(tensor.size for tensor in graph.tensors) < count**2:
            return self.session(graph_index, "builtin", keep_tensors=True)
        written = graph.producers().keys()
        spared = sum(tensor.size for tensor in written - set(tensors)) if tensors else 0
        if tensors and _WEIGHTS_FOR_A_VALUE * spared > sum(t.size for t in graph.tensors if t.is_constant):
            return self.session(graph_index, also=[t for t in tensors if t in written and t not in graph.outputs])
        return self.session(graph_index, keep_tensors=True)

    def observing_threads(self, threads: int) -> int:
        """At most so many, since each session that keeps every tensor can take a gigabyte."""
        each = max(sum(4 * tensor.size for tensor in graph.producers()) for graph in self.model.graphs)
        return max(min(threads, _OBSERVING_BYTES // (each + 1)), 1)

    def _write(self, graph_index: int, also: Sequence[Tensor]) -> Path | bytes:
        """LiteRT's public interface shows only a file's first graph, so the wanted one moves there."""
        graph = self.model.graphs[graph_index]
        first = replace(graph, outputs=[*graph.outputs, *also]) if also else graph
        bare = Model(first.with_callees(), path=self.model.path)
        if self._needs_lowering:
            from qtool.transforms.legalize.lower_circle import lower_circle_operators

            bare = bare.copy()
            lower_circle_operators(bare)
            replace_custom_operators(bare)
        if sum(tensor.data.nbytes for tensor in bare.tensors() if tensor.data) <= _IN_MEMORY_BYTES:
            formats.write(bare, content := io.BytesIO(), "tflite")
            return content.getvalue()
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="qtool-", ignore_cleanup_errors=True)
        return write_scratch(bare, Path(self._scratch.name, f"{len(self._files)}.tflite"), "tflite")


class Session:
    def __init__(self, file: Path | bytes, graph: Graph, kernels: str, keep_tensors: bool, shown_path: str) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        if isinstance(file, Path) and _OPENS_ONLY_ASCII_PATHS and not str(file).isascii():
            file = file.read_bytes()
        self.graph, self._shown_path = graph, shown_path
        self._index = {tensor: index for index, tensor in enumerate(graph.tensors)}
        # The sizes that stand in for dynamic ones need not fit together, so those graphs are allocated on first use.
        first_risky_axis = 0 if kernels == "default" else 1
        deferred = any(-1 in tensor.declared_shape[first_risky_axis:] for tensor in graph.inputs)
        self._shapes = None if deferred else [tensor.shape for tensor in graph.inputs]
        self._has_variables = any(tensor.is_variable for tensor in graph.tensors)
        try:
            with _creation, warnings.catch_warnings(action="ignore"):  # it warns that keeping tensors costs memory
                self._interpreter: Any = Interpreter(
                    # As text, it takes only names in UTF-8.
                    **({"model_content": file} if isinstance(file, bytes) else {"model_path": os.fsencode(file)}),
                    experimental_op_resolver_type=OpResolverType[_RESOLVERS[kernels]],
                    experimental_preserve_all_tensors=keep_tensors,
                )
            if not deferred:
                self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise self._failure("load", error) from None
        self._accessors = {tensor: self._interpreter.tensor(index) for tensor, index in self._index.items()}

    def invoke(self, sample: Sequence[Array], reset: bool = True) -> None:
        """Runs one sample. No array from `views` may be alive. `reset` clears variable tensors, as an LSTM's state."""
        try:
            self._resize([values.shape for values in sample])
            if reset and self._has_variables:
                self._interpreter.reset_all_variables()
            for tensor, values in zip(self.graph.inputs, sample, strict=True):
                self._interpreter.set_tensor(self._index[tensor], to_stored(tensor, values))
            self._interpreter.invoke()
        except (RuntimeError, ValueError) as error:
            raise self._failure("run", error) from None

    def repeat(self) -> None:
        """Runs what the inputs hold, and does nothing else."""
        try:
            self._interpreter.invoke()
        except (RuntimeError, ValueError) as error:
            raise self._failure("run", error) from None

    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]:
        """The outputs, as real values."""
        self.invoke(sample, reset)
        return [to_real(tensor, self.read(tensor)) for tensor in self.graph.outputs]

    def read(self, tensor: Tensor) -> Array:
        """A copy of the stored values. Only inputs and outputs can be read unless the session keeps its tensors."""
        return self.views([tensor])[0].copy()

    def views(self, tensors: Sequence[Tensor]) -> list[Array]:
        """The stored values, in LiteRT's own memory. Drop them before the next run."""
        views = []
        for tensor in tensors:
            try:
                view = self._accessors[tensor]()
            except ValueError:  # a tensor without elements has no memory
                view = np.empty((0,) * max(len(tensor.shape), 1), tensor.dtype)
            if view.dtype.char != "f" and tensor.dtype == "float32":  # many kernels set their output's type
                cause = f"the model is damaged: tensor {tensor.name!r} is float32, but LiteRT computes {view.dtype}"
                raise RunError(self._shown_path, cause, "Export the model again.")
            views.append(view)
        return views

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        if shapes != self._shapes:
            for tensor, shape in zip(self.graph.inputs, shapes, strict=True):
                self._interpreter.resize_tensor_input(self._index[tensor], shape)
            self._interpreter.allocate_tensors()
            self._shapes = shapes

    def _failure(self, action: str, error: Exception) -> RunError:
        cause = f"LiteRT cannot {action} it: {' '.join(str(error).split())}"
        return RunError(self._shown_path, cause, "Run `qtool check` on it, or export the model again.")
