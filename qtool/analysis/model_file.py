"""A model with the file that holds it."""

from __future__ import annotations

import hashlib
import os
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from qtool import formats
from qtool.errors import FileError
from qtool.formats.files import scratch_file
from qtool.model import Model
from qtool.reports.results.common import ModelIdentity
from qtool.runtime.litert import Program
from qtool.runtime.simulate import simulated
from qtool.targets.float16_arithmetic import arithmetic_of, simulated_in_float16
from qtool.targets.litert_kernels import is_foreign_to_litert

ModelSource = Model | str | os.PathLike[str]


def identity_of(source: ModelSource) -> ModelIdentity:
    """Of a model's or a bundle's file or, for a model in memory, of the file that it would be."""
    if isinstance(source, Model):
        with scratch_file(source) as file:
            return ModelFile(source, file).identity()
    with open(source, "rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return {"path": os.fspath(source), "bytes": os.path.getsize(source), "sha256": digest}


class ModelFile(NamedTuple):
    model: Model
    file: Path  # holds exactly this model

    @classmethod
    def open(cls, source: ModelSource, stack: ExitStack) -> ModelFile:
        if not isinstance(source, Model):
            return cls(formats.load(source), Path(source))
        # It may have been edited since it was loaded, so its own path says nothing about its size or hash.
        return cls(source, stack.enter_context(scratch_file(source)))

    def identity(self) -> ModelIdentity:
        return {**identity_of(self.file), "path": self.model.path}

    def program(self, stack: ExitStack) -> Program:
        """The model on LiteRT, or its simulation if it is a Circle model that LiteRT cannot compute.

        Float16 arithmetic is simulated too, so that every CPU gives the same figures.
        """
        if arithmetic_of(self.model) == "float16":
            return stack.enter_context(Program(simulated_in_float16(self.model)))
        program = stack.enter_context(Program(self.model, self.file))
        if self.model.format == "circle" and not _is_computable(program):
            return stack.enter_context(Program(simulated(self.model)))
        return program


def _is_computable(program: Program) -> bool:
    if is_foreign_to_litert(program.model):
        return False
    try:
        for graph in program.model.entry_graphs():
            program.session(program.model.graphs.index(graph))
    except FileError:
        return False
    return True
