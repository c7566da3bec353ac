"""Runs a Model on LiteRT's GPU accelerator, in float16 as applications do by default."""

from __future__ import annotations

import functools
import math
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qtool.errors import MissingExtraError, RunError
from qtool.formats.files import write_scratch
from qtool.model import Array, Graph, Model, Operator, Tensor
from qtool.runtime.isolated import IsolatedSession
from qtool.runtime.litert import to_real, to_stored
from qtool.runtime.runtimes import Runtime

TITLE = "LiteRT's GPU accelerator"

_REMEDY = "`qtool check --target gpu` finds what it is known to refuse."
_WAIT_EXPIRED = "code=7,"  # LiteRT's status when it gives up waiting for a result
_TOO_SLOW = "This GPU or driver is too slow for the model: LiteRT gave up waiting for a sample"
# The accelerator tells of these only in its log.
_SPLIT = re.compile(r"not supported by GPU delegate:\n(.*?)\n(\w+) operations will run on the GPU, and \D+(\d+)", re.S)
_INVALID_SHADER = b"Validation error"
_COMPLAINTS = re.compile(rb"^(?:[EF]\d{4} |ERROR: (?!\[)|Timeout \().*", re.M)


class _Compiled:
    """The first graph, with the CPU for whatever the GPU declines. Some files crash it."""

    def __init__(self, model: Model) -> None:
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.hardware_accelerator import HardwareAccelerator

        self._graph, self._shown_path = model.graphs[0], model.path
        for number, tensor in enumerate([*self._graph.inputs, *self._graph.outputs]):
            tensor.name = f"port {number}"  # it finds ports by name, which files need not keep distinct
        path = write_scratch(model, Path(tempfile.gettempdir(), "compiled.tflite"), "tflite")
        try:
            self._model: Any = CompiledModel.from_file(str(path), HardwareAccelerator.GPU | HardwareAccelerator.CPU)
            self._inputs, self._outputs = self._model.create_input_buffers(0), self._model.create_output_buffers(0)
        except RuntimeError:
            raise RunError(model.path, f"{TITLE} cannot load it", _REMEDY) from None

    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]:
        """It loads no model with variable tensors, so `reset` has nothing to clear."""
        for tensor, values, buffer in zip(self._graph.inputs, sample, self._inputs, strict=True):
            if values.size != tensor.size:
                cause = f"{TITLE} runs it on {list(tensor.shape)}, and a sample is {list(values.shape)}"
                raise RunError(self._shown_path, cause, "Quantize the float model with --input-shape.")
            buffer.write(np.ascontiguousarray(to_stored(tensor, values)))
        try:
            self._model.run_by_index(0, self._inputs, self._outputs)
            return list(map(_read, self._graph.outputs, self._outputs))
        except RuntimeError as error:
            cause = _TOO_SLOW if _WAIT_EXPIRED in str(error) else f"{TITLE} cannot run it"
            raise RunError(self._shown_path, cause, _REMEDY) from None


def _read(tensor: Tensor, buffer: Any) -> Array:
    shape = buffer.get_tensor_details()["shape"]
    return to_real(tensor, np.array(buffer.read(math.prod(shape), np.dtype(tensor.dtype).type)).reshape(shape))


class GpuSession(IsolatedSession):
    seconds = 600  # a software driver takes minutes to compile the shaders of a large model

    def __init__(self, model: Model, needs_whole: bool) -> None:
        super().__init__(_Compiled, model, TITLE)
        if split := _SPLIT.search(self._host.printed().decode(errors="replace")):
            reasons = "; ".join(reason.rstrip(". ") for reason in split[1].splitlines())
            cause = f"{TITLE} takes {split[2].lower()} operators, and leaves {split[3]} to the CPU ({reasons})"
            if needs_whole:
                raise RunError(model.path, cause, "--target litert allows that.")
            self.warnings = (f"{cause}.",)

    def _ask(self, action: str, *arguments: object) -> Any:
        try:
            result = super()._ask(action, *arguments)
        except RunError as error:
            if error.cause.startswith(_TOO_SLOW):  # which says nothing against the model
                raise MissingExtraError(f"{_TOO_SLOW}.") from None
            raise
        if _INVALID_SHADER in self._host.printed():  # it carries on, and returns wrong values
            raise RunError(self._shown_path, f"{TITLE} made an invalid shader of it", _REMEDY)
        return result

    def _printed(self) -> bytes:
        return b"\n".join(_COMPLAINTS.findall(super()._printed()))


@functools.cache
def has_driver() -> bool:
    """Whether the accelerator takes a model of one operator."""
    x, y = Tensor("x", (1, 4)), Tensor("y", (1, 4))
    graph = Graph("probe", [x], [y], [Operator("ABS", [x], [y])], [x, y])
    try:
        GpuSession(Model([graph]), needs_whole=True)
    except RunError:
        return False
    return True


class _Gpu(Runtime):
    needs_whole = False

    def is_installed(self) -> bool:
        return has_driver()

    def require_installed(self) -> None:
        if not has_driver():
            raise MissingExtraError("LiteRT finds no GPU. Install a Vulkan driver, such as Mesa's lavapipe.")

    def isolated(self, model: Model, path: Path | None = None) -> IsolatedSession:
        """The model is written anew, as its ports need distinct names."""
        return GpuSession(model, self.needs_whole)


class _WholeGpu(_Gpu):
    needs_whole = True


GPU = _Gpu("gpu", TITLE, "builtin", _Compiled, is_gpu=True)
WHOLE_GPU = _WholeGpu(*GPU)  # which refuses a model that it would share with the CPU
