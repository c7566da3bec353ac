"""An input whose features come in their own units needs more than 8 bits until the model has normalized them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from qtool.model import Operator, Tensor
from qtool.transforms.canonicalize.fuse import as_affine

_WIDE = ("int16", "float32")


def type_for_raw_features(
    tensor: Tensor, readers: Sequence[Operator], precision_of: Callable[[Operator], str]
) -> str | None:
    """The precision of the arithmetic that shifts or scales each of an input's features, if that was widened."""
    for op in readers:
        affine = as_affine(op, tensor, len(tensor.shape) - 1)
        if affine and max(values.size for values in affine) > 1 and precision_of(op) in _WIDE:
            return precision_of(op)
    return None


def raw_features_note(tensor: Tensor, needed: str, input_type: str, was_given: bool) -> str:
    cause = f"one {input_type} scale cannot hold its features before they are normalized"
    if was_given:
        return f"The input {tensor.name} loses accuracy, because {cause}. Use --input-type {needed}."
    return f"The input {tensor.name} is {needed}, not {input_type}, because {cause}. Feed it {needed} values."
