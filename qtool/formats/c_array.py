"""A model as C++ source for a microcontroller: an aligned array, its header, and the operators to register."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qtool.errors import FileError
from qtool.formats.encoder import ALIGNMENT
from qtool.formats.files import write
from qtool.formats.limits import MAX_C_ARRAY_BYTES
from qtool.formats.output import C_ARRAY, C_HEADER, atomic_output, require_writable
from qtool.model import Model, Operator, Tensor

EXTENSIONS = (".cc", ".cpp", ".cxx")

_BANNER = "// Written by qtool convert. Do not edit."
_BYTES_PER_LINE, _LINES_PER_PIECE = 16, 1 << 14
# MicroMutableOpResolver's methods are Add and the kind in camel case, but for these.
_IRREGULAR_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}
_SIGNAL_OPERATORS = """Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction
    FilterBankSquareRoot Framer Irfft OverlapAdd PCAN Rfft Stacker Window"""
_CUSTOM_METHODS = {
    "CIRCULAR_BUFFER": "CircularBuffer",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    "ethos-u": "EthosU",
    **{f"Signal{name}": name for name in _SIGNAL_OPERATORS.split()},
}


class CArray(NamedTuple):
    name: str  # of the array; the other symbols share its prefix
    size: int
    files: list[Path]


def save_c_array(model: Model, source: Path) -> CArray:
    """Writes `source` and the headers beside it, for a model as it was loaded. Only TFLite has a resolver."""
    prefix, content = c_identifier(source.stem, "model"), _content(model)
    texts = {source: _source(prefix, content), source.with_suffix(".h"): _header(prefix, model)}
    if model.format == "tflite":
        texts[source.with_name(f"{source.stem}_resolver.h")] = _resolver(prefix, model)
    kinds = {path: C_ARRAY if path == source else C_HEADER for path in texts}
    for path, kind in kinds.items():
        require_writable(path, model.path, kind=kind)
    with ExitStack() as outputs:  # none takes its name until all are whole
        for path, lines in texts.items():
            temporary = outputs.enter_context(atomic_output(path, kinds[path]))
            with temporary.open("w", encoding="ascii", newline="\n") as file:
                file.writelines(f"{line}\n" for line in lines)
    return CArray(f"{prefix}_data", len(content), list(texts))


def c_identifier(stem: str, fallback: str) -> str:
    """From a file's name. `fallback` goes ahead of one that does not start with a letter."""
    words = "_".join(re.findall("[A-Za-z0-9]+", stem))
    return words if words[:1].isalpha() else f"{fallback}_{words}".rstrip("_")


def _content(model: Model) -> bytes:
    """The file's own bytes, unless its weights lie outside the FlatBuffer, where microcontrollers do not look."""
    path = Path(model.path)
    if (size := path.stat().st_size) > MAX_C_ARRAY_BYTES:
        cause = f"it has {size:,} bytes, and the limit for a C array is {MAX_C_ARRAY_BYTES:,}"
        raise FileError(path, cause, "Quantize it, or load it from a file.")
    if not model.extras.get("offset_buffers"):
        return path.read_bytes()
    rewritten = io.BytesIO()
    write(model, rewritten, model.format)
    return rewritten.getvalue()


def _source(prefix: str, content: bytes) -> Iterator[str]:
    """Includes nothing, so that it compiles anywhere and under any file name."""
    yield f'{_BANNER}\n\nextern "C" {{\n'
    yield f"extern const unsigned int {prefix}_size = {len(content)};"
    yield f"alignas({ALIGNMENT}) extern const unsigned char {prefix}_data[] = {{"
    literals = np.array([f" 0x{value:02x}," for value in range(256)], "S6")
    width, step = literals.itemsize * _BYTES_PER_LINE, _BYTES_PER_LINE * _LINES_PER_PIECE
    for start in range(0, len(content), step):
        text = literals[np.frombuffer(content[start : start + step], np.uint8)].tobytes().decode()
        yield "\n".join(f" {text[column : column + width]}" for column in range(0, len(text), width))
    yield '};\n\n}  // extern "C"'


def _header(prefix: str, model: Model) -> Iterator[str]:
    yield f"{_BANNER}\n//"
    yield from (f"// Input  {_describe(tensor)}" for tensor in model.graphs[0].inputs)
    yield from (f"// Output {_describe(tensor)}" for tensor in model.graphs[0].outputs)
    yield '\n#pragma once\n\n#ifdef __cplusplus\nextern "C" {\n#endif\n'
    yield f"extern const unsigned char {prefix}_data[];  // aligned to {ALIGNMENT} bytes"
    yield f"extern const unsigned int {prefix}_size;"
    yield "\n#ifdef __cplusplus\n}\n#endif"


def _describe(tensor: Tensor) -> str:
    text = f"{_quoted(tensor.name)}: {tensor.dtype} {list(tensor.shape)}"
    if (parameters := tensor.quantization) and parameters.scale.size == 1:
        text += f", real = {parameters.scale.item():.9g} * (code - ({parameters.zero_point.item()}))"
    return text


def _quoted(name: str) -> str:
    """One line of ASCII that ends in a quote, so that no name can end its comment or extend it."""
    return json.dumps(name)


def _resolver(prefix: str, model: Model) -> Iterator[str]:
    """A template, so that this header too compiles without TFLite Micro's."""
    methods = {(op.kind, op.label): _method(op) for op in model.operators()}
    yield f"{_BANNER}\n//\n//   tflite::MicroMutableOpResolver<{prefix}_operator_count> resolver;"
    yield f"//   if (!{prefix}_add_operators(resolver)) return kTfLiteError;\n\n#pragma once\n"
    yield f"constexpr unsigned int {prefix}_operator_count = {max(len(methods), 1)};\n"
    yield f"template <typename Resolver>\nbool {prefix}_add_operators(Resolver& resolver) {{"
    for (_, label), method in sorted(methods.items()):
        if method:
            yield f"  if (resolver.Add{method}() != 0) return false;"
        else:
            yield f"  // The count leaves room for your own resolver.AddCustom({_quoted(label)}, registration)."
    yield "  return true;\n}"


def _method(op: Operator) -> str | None:
    if op.kind == "CUSTOM":
        return _CUSTOM_METHODS.get(op.custom_code)
    return _IRREGULAR_METHODS.get(op.kind) or op.kind.title().replace("_", "")
