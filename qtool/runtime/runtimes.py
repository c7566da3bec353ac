"""The runtimes that can run on this machine, and how to open each."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from qtool.model import Model
from qtool.runtime.litert import Program
from qtool.runtime.micro import MicroSession
from qtool.runtime.onert import OnertSession
from qtool.runtime.steps import Runner


class Runtime(NamedTuple):
    kernels: str  # those of LiteRT that come closest, since only LiteRT shows the tensors inside a model
    session: Callable[[Model], Runner] | None = None  # runs a model's first graph; None for LiteRT itself
    rsqrt: str = "litert"  # its variant in `qtool.numerics.rsqrt`

    @property
    def is_litert(self) -> bool:
        return self.session is None

    def open(self, program: Program, graph_index: int = 0) -> Runner:
        if self.session is None:
            return program.session(graph_index, self.kernels)
        model = program.model
        if graph_index:
            model = Model(model.graphs[graph_index].with_callees(), format=model.format, path=model.path)
        return self.session(model)


LITERT = Runtime("default")
LITERT_REFERENCE = Runtime("reference")
TFLITE_MICRO = Runtime("reference", MicroSession, rsqrt="tflite-micro")
ONERT = Runtime("builtin", OnertSession)
