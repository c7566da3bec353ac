"""The runtimes that can run on this machine, and how to open each."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from qtool.errors import MissingExtraError
from qtool.model import Model
from qtool.runtime.litert import Program
from qtool.runtime.micro import MicroSession
from qtool.runtime.onert import OnertSession
from qtool.runtime.steps import Runner


class Runtime(NamedTuple):
    name: str  # as --runtime has it, which is also its package's name
    title: str
    kernels: str  # those of LiteRT that come closest, since only LiteRT shows the tensors inside a model
    session: Callable[[Model], Runner] | None = None  # runs a model's first graph; None for LiteRT and for a runner
    rsqrt: str = "litert"  # its variant in `qtool.numerics.rsqrt`
    command: tuple[str, ...] = ()  # of a runner
    is_gpu: bool = False  # LiteRT's, so its models also run on the CPU, and its bundles on LiteRT-LM

    @property
    def is_litert(self) -> bool:
        return self.session is None and not self.command

    def is_installed(self) -> bool:
        return not self.session or importlib.util.find_spec(self.name.replace("-", "_")) is not None

    def require_installed(self) -> None:
        if not self.is_installed():
            raise MissingExtraError.of_package(self.name, f"Running on {self.title}")

    def open(self, program: Program, graph_index: int = 0, path: Path | None = None) -> Runner:
        """`path` names a file that holds exactly the program's model, so that a device gets those very bytes."""
        if self.is_litert:
            return program.session(graph_index, self.kernels)
        model = program.model
        if graph_index:
            model, path = Model(model.graphs[graph_index].with_callees(), format=model.format, path=model.path), None
        if self.session is None:
            from qtool.runtime.runner import CommandSession

            return CommandSession(self.command, model, path)

        self.require_installed()
        return self.isolated(model, path)

    def isolated(self, model: Model, path: Path | None = None) -> Runner:
        from qtool.runtime.isolated import IsolatedSession

        assert self.session is not None
        return IsolatedSession(self.session, model, self.title, path)


def runner(command: str) -> Runtime:
    """What `--runner` names."""
    from qtool.runtime.runner import split_command

    return Runtime("runner", "the runner", "reference", command=tuple(split_command(command)))


LITERT = Runtime("litert", "LiteRT", "default")
LITERT_REFERENCE = Runtime("litert-reference", "LiteRT", "reference")
TFLITE_MICRO = Runtime("tflite-micro", "TFLite Micro", "reference", MicroSession.of_file, rsqrt="tflite-micro")
ONERT = Runtime("onert", "onert", "builtin", OnertSession.of_file)
