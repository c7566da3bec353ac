"""An ONNX file as MODEL: onnx2tf converts it, and ONNX Runtime says whether the result is the same model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from qtool.formats.foreign import is_onnx
from qtool.model import Model
from qtool.reports.diagnostics import Diagnostic, coded

Source = TypeVar("Source")


def converted(source: Source, options: Mapping[str, Any]) -> tuple[Source | Model, dict[str, Any]]:
    """An ONNX file as a float model, and the options without those that its conversion has used up."""
    rest = dict(options)
    converter = rest.pop("converter", None)
    if is_onnx(source):
        from qtool.api.onnx.convert import convert_onnx

        shapes = options.get("input_shape") or options.get("input_shapes") or {}
        return converted(convert_onnx(source, converter, shapes), rest)
    if isinstance(source, Model) and source.conversion:
        rest = {name: value for name, value in rest.items() if name not in ("input_shape", "input_shapes")}
    return source, rest


def conversion_diagnostics(model: Model) -> list[Diagnostic]:
    return coded("interface", *model.conversion.changes()) if model.conversion else []
