"""The user's ONNX file on ONNX Runtime: its inputs, and what it computes for made-up samples."""

from __future__ import annotations

import itertools
import mmap
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qtool.data.ports import MAX_SAMPLE_ELEMENTS
from qtool.errors import FileError, UsageError
from qtool.model import Array

# ONNX Runtime reports to Microsoft unless this is set before it starts. onnx2tf runs it too.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}

_EXPORT_AGAIN = "Export it again, with only standard operators."
_ONLY_FATAL_ERRORS = 4
_MADE_UP = ((-2, (0, 1)), (0, (1,)), (0, (0,)))  # for each sample, the lowest real value and the integers
# A protobuf entry with the key "location", up to the length of its value: the name of a file of weights.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


class Trial(NamedTuple):
    inputs: dict[str, Array]
    outputs: dict[str, Array]
    rounding: float  # the relative change in the outputs when the inputs move by their last bit


class Original(NamedTuple):
    path: str
    shapes: dict[str, tuple[int, ...]]  # of the inputs, all fixed
    has_dynamic_shapes: bool
    trials: list[Trial]
    weight_files: list[str]  # relative to its folder


def open_original(path: str, input_shapes: Mapping[str, Sequence[int]]) -> Original:
    session = _session(path)
    inputs = session.get_inputs()
    for name in input_shapes.keys() - {each.name for each in inputs}:
        known = ", ".join(each.name for each in inputs)
        raise UsageError(f"--input-shape: the model has no input {name!r}. It has: {known}.")
    for port in (*inputs, *session.get_outputs()):
        if not re.fullmatch(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)", port.type):
            cause = f"{port.name!r} has the type {port.type}, which qtool cannot feed or compare"
            raise FileError(path, cause, "Export the model with inputs and outputs of plain numbers.")
    _require_lengths({each.name: each.shape for each in inputs if each.name not in input_shapes})
    shapes = {each.name: _fixed_shape(each.name, each.shape, input_shapes.get(each.name)) for each in inputs}
    is_dynamic = any(tuple(each.shape) != shapes[each.name] for each in inputs)
    return Original(path, shapes, is_dynamic, _trials(session, shapes, path), _weight_files(path))


def _session(path: str) -> Any:
    os.environ.update(NO_TELEMETRY)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _ONLY_FATAL_ERRORS, 1
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # its kinds of error have no base of their own
        remedy = f"If its weights are in a file of their own, keep that beside it. Otherwise: {_EXPORT_AGAIN}"
        raise FileError(path, f"ONNX Runtime cannot load this ONNX model: {_words(error)}", remedy) from None


def _lengths(declared: Sequence[int | str | None]) -> list[int]:
    return [length if isinstance(length, int) and length >= 0 else -1 for length in declared]


def _require_lengths(shapes: Mapping[str, Sequence[int | str | None]]) -> None:
    """Names every input that needs one, so that one more run will do."""
    examples = {
        name: ",".join(str(n) if n >= 0 else "N" if axis else "1" for axis, n in enumerate(lengths))
        for name, declared in shapes.items()
        if -1 in (lengths := _lengths(declared))[1:] or lengths == [-1]
    }
    if first := next(iter(examples), None):
        flags = " ".join(f"--input-shape {name}={example}" for name, example in examples.items())
        raise UsageError(f"Input {first!r} has the dynamic shape {list(shapes[first])}. Fix it with {flags}.")


def _fixed_shape(name: str, declared: Sequence[int | str | None], given: Sequence[int] | None) -> tuple[int, ...]:
    """An open batch is 1 unless it is given."""
    lengths = _lengths(declared)
    if given is None:
        given = list(map(abs, lengths))
    elif len(given) != len(lengths) or any(n < 1 or w not in (n, -1) for n, w in zip(given, lengths, strict=True)):
        raise UsageError(
            f"--input-shape: {list(given)} does not fit input {name!r} of shape {lengths}."
            " Give the axes in the ONNX model's order; only those marked -1 can change."
        )
    if np.prod(given, dtype=float) > MAX_SAMPLE_ELEMENTS:
        raise UsageError(f"Input {name!r} of shape {list(given)} is over the limit of {MAX_SAMPLE_ELEMENTS:,} values.")
    return tuple(map(int, given))


def _trials(session: Any, shapes: dict[str, tuple[int, ...]], path: str) -> list[Trial]:
    """Integers may be tokens, masks or lengths, so they are 0 or 1. What the model cannot take is left out.

    A row has both, unless the model takes no such sample. Runtimes differ on a mask that hides every token.
    """
    random, names = np.random.default_rng(0), [each.name for each in session.get_outputs()]
    trials, fault = list[Trial](), "its outputs are not finite"
    for mixes_rows, (lowest_real, integers) in itertools.product((True, False), _MADE_UP):
        if trials and not mixes_rows:
            break
        inputs = {}
        for each in session.get_inputs():
            dtype, shape = np.dtype({"float": "float32"}.get(each.type[7:-1], each.type[7:-1])), shapes[each.name]
            values = random.uniform(lowest_real, 1, shape) if dtype.kind == "f" else random.choice(integers, shape)
            if mixes_rows and dtype.kind != "f" and shape and shape[-1] > 1:
                values = random.integers(2, size=shape)
                values[..., 0], values[..., -1] = 1, 0  # the first token often stands for the whole text
            inputs[each.name] = np.asarray(values, dtype)
        try:
            outputs, nearby = (session.run(names, each) for each in (inputs, _nudged(inputs)))
        except Exception as error:
            fault = _words(error)
            continue
        if not any(np.isnan(values).any() for values in outputs):
            rounding = max(map(_relative_change, outputs, nearby), default=0.0)
            trials.append(Trial(inputs, dict(zip(names, outputs, strict=True)), rounding))
    if not trials:
        cause = f"its conversion cannot be checked, since it fails on made-up samples in ONNX Runtime: {fault}"
        raise FileError(path, cause, "Check --input-shape, or convert it with onnx2tf and give the .tflite file.")
    return trials


def _nudged(inputs: dict[str, Array]) -> dict[str, Array]:
    return {name: np.asarray(np.nextafter(x, x + 1)) if x.dtype.kind == "f" else x for name, x in inputs.items()}


def _relative_change(first: Array, second: Array) -> float:
    if first.shape != second.shape:
        return 1.0
    before, after = (np.nan_to_num(values.astype(float), posinf=0, neginf=0) for values in (first, second))
    return float(np.linalg.norm(after - before) / (np.linalg.norm(before) or 1))


def _weight_files(path: str) -> list[str]:
    """Only those within the model's folder, as ONNX demands."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        spans = [(match.end(), match[1]) for match in _LOCATION.finditer(content)]
        lengths = [(start, sum((byte & 0x7F) << 7 * n for n, byte in enumerate(varint))) for start, varint in spans]
        names = {Path(os.fsdecode(content[start : start + length])) for start, length in lengths}
    inside = (name for name in names if not name.anchor and ".." not in name.parts)
    return sorted(str(name) for name in inside if os.path.isfile(Path(path).parent / name))


def _words(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
