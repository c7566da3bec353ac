"""The forms of an operator that a runtime gets wrong, each beside the form that it gets right."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from qtool.model import Operator
from qtool.operators import Trait, has_trait
from qtool.transforms.legalize import arithmetic, fewer_axes, pieces, windows
from qtool.transforms.legalize.steps import MOST_AXES, RewritePattern


class Quirk(NamedTuple):
    kinds: str  # between spaces
    holds: Callable[[Operator], bool]
    fault: str | None  # with {kind} to fill in; None for a precaution, where the operator may be right as it is
    rewrite_pattern: RewritePattern | None = None
    precisions: tuple[str, ...] = ()  # all, if empty

    def concerns(self, op: Operator, precision: str) -> bool:
        return op.kind in self.kinds.split() and precision in (self.precisions or (precision,)) and self.holds(op)


def always(op: Operator) -> bool:
    return True


def has_many_axes(op: Operator) -> bool:
    return any(len(tensor.shape) > MOST_AXES for tensor in (*op.operands, *op.outputs))


def broadcasts_many_axes(op: Operator) -> bool:
    return has_many_axes(op) and op.operand(0).shape != op.operand(1).shape


def is_grouped(op: Operator) -> bool:
    return op.operand(0).shape[-1:] != op.operand(1).shape[-1:]


def counts_from_the_end(op: Operator) -> bool:
    """Whether its second operand has a negative axis."""
    return op.operand(1).is_constant and bool((op.operand(1).array() < 0).any())


def has_implied_axes(op: Operator) -> bool:
    """Of a STRIDED_SLICE."""
    masks = op.options.get("ellipsis_mask") or op.options.get("new_axis_mask")
    return bool(masks) or op.operand(1).size < len(op.operand(0).shape)


def pads_by_its_input(op: Operator) -> bool:
    source, result = op.operand(2), op.outputs[0]
    if len(source.shape) != 4 or len(result.shape) != 4:
        return False
    return any(
        windows.leading_padding(op, source, axis) != windows.leading_padding(op, result, axis) for axis in (1, 2)
    )


def lacks_type(title: str, dtype: str, kinds: str) -> Quirk:
    """These kinds have no kernel for values of this plain type."""

    def holds(op: Operator) -> bool:
        keeps_type = op.kind not in ("ARG_MAX", "ARG_MIN") and not has_trait(op, Trait.COMPARES)
        return (op.outputs[0] if keeps_type else op.operand(0)).dtype == dtype

    return Quirk(kinds, holds, f"{title} has no {dtype} kernel for {{kind}}")


def needs_computed_first_operand(title: str) -> Quirk:
    fault = f"{title} needs a computed first operand in {{kind}}"
    return Quirk("BATCH_MATMUL", lambda op: op.operand(0).is_constant, fault, arithmetic.constant_on_the_right)


def shared_quirks(title: str) -> tuple[Quirk, ...]:
    """What every microcontroller's runtime and NPU is strict about."""
    return (
        Quirk(
            "TRANSPOSE", counts_from_the_end, f"{title} takes no negative axis in TRANSPOSE", fewer_axes.transposition
        ),
        Quirk(
            "STRIDED_SLICE",
            has_implied_axes,
            f"{title} needs one start for each axis of a STRIDED_SLICE, and no ellipsis or new axis",
            pieces.plain_slice,
        ),
        Quirk("ARG_MAX ARG_MIN", lambda op: op.outputs[0].dtype != "int32", f"{title} has {{kind}} only into int32"),
    )


def four_axes_quirks(title: str) -> tuple[Quirk, ...]:
    elementwise = "ADD SUB MUL MAXIMUM MINIMUM SQUARED_DIFFERENCE PRELU LOGISTIC TANH RELU RELU6 RELU_N1_TO_1 RSQRT"
    rewrite_patterns: dict[str, RewritePattern] = {
        elementwise: fewer_axes.elementwise,
        "SOFTMAX L2_NORMALIZATION": fewer_axes.rows,
        "MEAN REDUCE_MAX REDUCE_MIN": fewer_axes.reduction,
        "PAD PADV2": fewer_axes.padding,
        "CONCATENATION": fewer_axes.concatenation,
        "TRANSPOSE": fewer_axes.transposition,
        "SLICE STRIDED_SLICE": pieces.plain_slice,
        "SPLIT": pieces.split_as_slices,
        "FULLY_CONNECTED": fewer_axes.dense,
    }
    fault = f"{title} runs {{kind}} on at most four axes"
    return tuple(
        Quirk(kinds, has_many_axes, fault, rewrite_pattern) for kinds, rewrite_pattern in rewrite_patterns.items()
    )
