"""An input whose features come in their own units needs more bits than the rest until the model has normalized them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from qtool.model import Model, Operator, Tensor
from qtool.transforms.canonicalize.fuse import as_affine

_WIDER = {"int8": ("int16", "float32"), "uint8": ("int16", "float32"), "int16": ("float32",)}


def normalizes_an_input(model: Model) -> bool:
    graph = model.graphs[0]
    readers = graph.consumers()
    return any(_scales_each_feature(op, tensor) for tensor in graph.inputs for op in readers[tensor])


def default_input_type(
    tensor: Tensor, dtype: str, readers: Sequence[Operator], precision_of: Callable[[Operator], str], notes: list[str]
) -> str:
    """`dtype`, unless the arithmetic that normalizes this input was widened. Then its type, and a note says so."""
    scalers = (precision_of(op) for op in readers if _scales_each_feature(op, tensor))
    if not (needed := next((precision for precision in scalers if precision in _WIDER.get(dtype, ())), None)):
        return dtype
    notes.append(
        f"The input {tensor.name} is {needed}, not {dtype}, because one {dtype} scale cannot hold its features before "
        f"they are normalized. Feed it {needed} values."
    )
    return needed


def _scales_each_feature(op: Operator, tensor: Tensor) -> bool:
    affine = as_affine(op, tensor)
    return affine is not None and max(values.size for values in affine) > 1
