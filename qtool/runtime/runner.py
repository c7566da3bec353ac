"""Runs a model through the user's own command, as `--runner` asks. docs/runners.md has the protocol."""

from __future__ import annotations

import itertools
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from qtool.errors import RunError, UsageError
from qtool.formats.files import scratch_folder, write_scratch
from qtool.model import Array, Model, Tensor
from qtool.operators import Trait, has_trait
from qtool.runtime import limits
from qtool.runtime.litert import to_real, to_stored

# Long enough to flash a board, and to send it each sample over a serial line.
_SECONDS_TO_START = 60
_SECONDS_A_SAMPLE = 5
_BYTES_A_CALL = 1 << 26  # of inputs and outputs: few calls, since each may flash a board, in bounded memory
_GUARDIAN = Path(__file__).with_name("guardian.py")


def split_command(command: object) -> list[str]:
    if not isinstance(command, str):
        raise UsageError(f"The option runner takes a command as one string, not a {type(command).__name__}.")
    try:
        words = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    except ValueError as error:
        raise UsageError(f"--runner {command!r} cannot be split into words: {error}.") from None
    if not words:
        raise UsageError("--runner needs a command.")
    if not shutil.which(words[0]):
        raise UsageError(f"--runner: {words[0]} is not a program that can be run. Give its path, or its interpreter.")
    return words


def execute(
    flag: str, words: Sequence[object], seconds: float, errors: int, environment: Mapping[str, str] | None = None
) -> str | None:
    """Runs the program that `flag` names, and leaves none of its processes behind. Returns how it failed, if it did."""
    command = [sys.executable, "-P", str(_GUARDIAN), *map(str, words)]
    # Leaving the block, for whatever reason, closes the guardian's input and waits until it has cleaned up.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=environment
    ) as guardian:
        assert guardian.stdout is not None
        try:
            guardian.wait(seconds)
        except subprocess.TimeoutExpired:
            return limits.overdue(seconds)
        outcome = guardian.stdout.read().decode() or str(guardian.returncode)
    if not outcome.lstrip("-").isdigit():
        remedy = "A script needs a first line such as #!/bin/sh, and line ends of Unix (LF), not of Windows."
        raise UsageError(f"{flag}: {words[0]} cannot be started: {outcome}. {remedy}")
    return limits.ending(int(outcome)) if int(outcome) else None


class CommandSession:
    """Runs the first graph. `path` names a file that holds exactly this model."""

    def __init__(self, words: Sequence[str], model: Model, path: Path | None = None) -> None:
        self.graph = model.graphs[0]
        self._words, self._model, self._path = words, model, path
        has_variables = any(tensor.is_variable for tensor in model.tensors())
        self._has_state = has_variables or any(has_trait(op, Trait.STATEFUL) for op in model.operators())
        self._history: list[Sequence[Array]] = []
        for tensor in (*self.graph.inputs, *self.graph.outputs):
            if tensor.dtype in ("string", "resource", "variant"):
                raise UsageError(f"--runner cannot pass {tensor.name!r}, since a {tensor.dtype} has no fixed size.")

    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]:
        """The outputs, as real values. State does not outlast a call, so the steps since `reset` are run again."""
        self._history = [*self._history, sample] if self._has_state and not reset else [sample]
        return self._call(self._history)[-1]

    def run_all(self, samples: Iterable[Sequence[Array]], sequence: bool) -> Iterator[list[Array]]:
        """In as few calls as the model's state allows."""
        size = sum(_bytes(tensor) for tensor in (*self.graph.inputs, *self.graph.outputs))
        count = (None if sequence else 1) if self._has_state else max(_BYTES_A_CALL // max(size, 1), 1)
        remaining = iter(samples)
        while batch := list(itertools.islice(remaining, count)):
            yield from self._call(batch)

    def _call(self, batch: Sequence[Sequence[Array]]) -> list[list[Array]]:
        with scratch_folder() as folder:
            model = self._write_model(folder)
            inputs = [self._write_input(folder, position, batch) for position in range(len(self.graph.inputs))]
            outputs = [folder / f"output{position}.bin" for position in range(len(self.graph.outputs))]
            seconds = limits.time_limit(_SECONDS_TO_START + _SECONDS_A_SAMPLE * len(batch))
            # A file, since a pipe would stay open for as long as anything that the runner leaves running.
            with (folder / "errors").open("w+b") as errors:
                words = [*self._words, model, len(batch), *inputs, "--", *outputs]
                fault = execute("--runner", words, seconds, errors.fileno())
                fault = fault or self._size_fault(outputs, len(batch))
                if fault:
                    errors.seek(0)
                    cause = limits.with_last_words(f"the runner {fault}", errors.read())
                    raise RunError(
                        self._model.path, cause, "`qtool check --target` finds what a runtime is known to refuse."
                    )
            columns = [
                np.fromfile(path, _little_endian(tensor)).reshape(len(batch), *tensor.shape)
                for tensor, path in zip(self.graph.outputs, outputs, strict=True)
            ]
        pairs = list(zip(self.graph.outputs, columns, strict=True))
        return [[to_real(tensor, column[row, ...]) for tensor, column in pairs] for row in range(len(batch))]

    def _write_model(self, folder: Path) -> Path:
        """Always with its format's extension, which some runtimes go by."""
        path = folder / f"model.{self._model.format}"
        return shutil.copyfile(self._path, path) if self._path else write_scratch(self._model, path)

    def _write_input(self, folder: Path, position: int, batch: Sequence[Sequence[Array]]) -> Path:
        tensor, path = self.graph.inputs[position], folder / f"input{position}.bin"
        with path.open("wb") as file:
            for sample in batch:
                if sample[position].size != tensor.size:
                    raise UsageError(
                        f"A runner takes {tensor.name!r} as {list(tensor.shape)}, but a sample is "
                        f"{list(sample[position].shape)}. Quantize the model with that --input-shape."
                    )
                file.write(to_stored(tensor, sample[position]).astype(_little_endian(tensor)).tobytes())
        return path

    def _size_fault(self, paths: Sequence[Path], count: int) -> str | None:
        for tensor, path in zip(self.graph.outputs, paths, strict=True):
            written, wanted = path.stat().st_size if path.is_file() else 0, count * _bytes(tensor)
            if written != wanted or not path.is_file():
                expected = f"{count} samples of {tensor.dtype}{list(tensor.shape)} take {wanted}"
                return f"wrote {written} bytes for {tensor.name!r}, but {expected}"
        return None


def _little_endian(tensor: Tensor) -> np.dtype[np.generic]:
    return np.dtype(tensor.dtype).newbyteorder("<")


def _bytes(tensor: Tensor) -> int:
    return tensor.size * _little_endian(tensor).itemsize
