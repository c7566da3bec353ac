"""Features in their own units, and a waveform, need more bits than the rest until the model has normalized them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from qtool.model import Model, Operator, Tensor
from qtool.plan import front_end
from qtool.plan.decision import Decision
from qtool.transforms.canonicalize.fuse import as_affine

_WIDER = {"int8": ("int16", "float32"), "uint8": ("int16", "float32"), "int16": ("float32",)}


def normalizes_an_input(model: Model) -> bool:
    graph = model.graphs[0]
    readers = graph.consumers()
    return any(_scales_each_feature(op, tensor) for tensor in graph.inputs for op in readers[tensor])


def default_input_type(
    tensor: Tensor, dtype: str, readers: Sequence[Operator], decisions: Mapping[Operator, Decision], notes: list[str]
) -> str:
    """`dtype`, unless a spectrogram or a normalization reads this input in a wider type. A note then says so."""
    decided = {op: decisions.get(op, Decision("float32")) for op in readers}
    if dtype in ("int8", "uint8") and any(each.reason == front_end.REASON for each in decided.values()):
        notes.append(f"The input {tensor.name} stays float32, because 8 bits would lose its quiet sounds.")
        return "float32"
    scalers = (each.precision for op, each in decided.items() if _scales_each_feature(op, tensor))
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
