"""A guard against NaN that changes nothing, as PyTorch's attention has behind its softmax when it comes through ONNX.

onnx2tf spells the choice as products, and NaN times zero is NaN. Its comparison keeps the model off most devices.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qtool.model import Operator, constant
from qtool.transforms.editing import has_fixed_shape
from qtool.transforms.patterns.formulas import computed, is_pointwise
from qtool.transforms.patterns.matcher import Context, Part, Pattern, Spelling

_POINTS = np.array([-1e30, -2.5, -1e-3, 0, 1e-3, 0.5, 1, 2.5, 1e30])


def _finds_nan(op: Operator) -> bool:
    return op.kind == "NOT_EQUAL" and op.inputs[0] is op.inputs[1] and has_fixed_shape(op.outputs[0])


def _belongs(op: Operator) -> bool:
    """With these a NaN passes, and the part is a polynomial, which a few points tell from the identity."""
    is_arithmetic = op.kind in ("CAST", "ADD", "SUB", "MUL") and op.activation == "NONE"
    return _finds_nan(op) or (is_arithmetic and is_pointwise(op))


def _spellings(part: Part, _: Context) -> Iterator[Spelling]:
    for_numbers = [op.replace(kind="LESS") if _finds_nan(op) else op for op in part.operators]
    values = computed(for_numbers, part.source, _POINTS)
    if (values[part.source] == values[part.result]).all():
        one = constant(f"{part.result.name}/one", 1)  # which `drop_identities` takes away
        yield Spelling([Operator("MUL", [part.source, one], [part.result])])


IDLE_GUARD = Pattern(_finds_nan, _belongs, _spellings)
