"""Runs onnx2tf as a program, since the versions that it pins cannot share qtool's environment."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from qtool import formats
from qtool.api.onnx.original import NO_TELEMETRY, Original, open_original
from qtool.api.onnx.parity import matched_ports
from qtool.data.frames import CHANNELS
from qtool.errors import FileError, MissingExtraError, UsageError
from qtool.formats.files import scratch_folder
from qtool.formats.output import PathLike
from qtool.model import Model
from qtool.model.conversion import Conversion
from qtool.runtime import limits
from qtool.runtime.runner import execute

_SECONDS = 3600  # most models take under a minute
_BY_HAND = "Export it with litert-torch if it is from PyTorch, or run onnx2tf yourself and give the .tflite file."


def convert_onnx(path: PathLike, converter: PathLike | None, input_shapes: Mapping[str, Sequence[int]]) -> Model:
    """The float model, which has been held to what ONNX Runtime computes for the original."""
    program = _find(converter)
    original = open_original(os.fspath(path), input_shapes)
    with scratch_folder() as folder:
        copy, size = _copy(original, folder)
        result = _run(program, original, copy, folder / "converted")
        try:
            model = formats.load(result)  # the mapping outlasts the file
            inputs, outputs = matched_ports(original, model, result)
        except FileError as error:
            cause = f"the model that {program.name} made of it is wrong: {error.cause}"
            raise FileError(path, cause, _BY_HAND) from None
    model.path, model.conversion = original.path, Conversion(size, inputs, outputs)
    return model


def _find(converter: PathLike | None) -> Path:
    if not isinstance(converter, str | os.PathLike | None):
        raise UsageError(f"The option converter takes a program's path, not {type(converter).__name__}.")
    if found := shutil.which(converter or "onnx2tf"):
        return Path(found).absolute()
    missing = f"--converter {converter} is not a program that can be run" if converter else "none is on the PATH"
    raise MissingExtraError(
        f"An ONNX model needs the converter onnx2tf, and {missing}. This gives it an environment of its own:",
        "  uv tool install --python 3.12 onnx2tf",
    )


def _copy(original: Original, folder: Path) -> tuple[Path, int]:
    """The converter writes over its input. Returns the copy, and its size with its files of weights."""
    source, copy = Path(original.path), folder / "original" / "model.onnx"
    files = {copy.parent / name: source.parent / name for name in original.weight_files} | {copy: source}
    try:
        for destination, file in files.items():
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, destination)
    except OSError as error:
        cause = f"it cannot be copied to {folder.parent} ({error.strerror})"
        raise FileError(source, cause, "Free some space there, or set TMPDIR to another folder.") from None
    return copy, sum(map(os.path.getsize, files))


def _run(program: Path, original: Original, copy: Path, output: Path) -> Path:
    command = [str(program), "-i", str(copy), "-o", str(output)]
    if original.has_dynamic_shapes:
        command += [
            "-ois",
            *(f"{name}:{','.join(map(str, shape))}" for name, shape in original.shapes.items() if shape),
        ]
    # It would move axis 1 of every input to the end, which suits only images that have their channels there.
    if kept := [name for name, shape in original.shapes.items() if len(shape) > 2 and not _is_channels_first(shape)]:
        command += ["-kat", *kept]
    # It calls other programs of its own environment, which need not be active.
    search_path = os.pathsep.join([str(program.resolve().parent), *os.get_exec_path()])
    environment = {**os.environ, **NO_TELEMETRY, "PATH": search_path}
    environment["TQDM_DISABLE"] = "1"  # its progress bars would fill the message of a failure
    with tempfile.TemporaryFile() as errors:
        fault = execute("--converter", command, limits.time_limit(_SECONDS), errors.fileno(), environment)
        results = sorted(output.glob("*_float32.tflite"))
        if fault or not results:
            errors.seek(0)
            cause = limits.with_last_words(f"{program.name} {fault or 'wrote no float32 model'}", errors.read())
            raise FileError(original.path, cause, _BY_HAND)
    return results[0]


def _is_channels_first(shape: Sequence[int]) -> bool:
    return len(shape) == 4 and shape[1] in CHANNELS and shape[3] not in CHANNELS
