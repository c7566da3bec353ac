"""The forms of float operators that LiteRT's GPU accelerator declines or gets wrong, each beside an equivalent."""

from __future__ import annotations

from qtool.model import Operator
from qtool.targets.quirks import (
    Quirk,
    always,
    four_axes_quirks,
    has_many_axes,
    needs_computed_first_operand,
    pads_by_its_input,
    shared_quirks,
)
from qtool.transforms.legalize import arithmetic, fewer_axes, float16_limits, gathers, pieces, windows
from qtool.transforms.legalize import gpu_layout as layout

# Those that its library names. Only rms_norm was run.
_COMPOSITES = """
    cache_update fused_sdpa_cache_update group_norm qkv_norm_rope rms_norm rope runtime_bmm
    scaled_dot_product_attention sdpa_transposed swiglu
"""
_GPU = "the GPU"
_ARITHMETIC = "ADD SUB MUL DIV MAXIMUM MINIMUM POW SQUARED_DIFFERENCE"
_FEW_AXES = "the GPU needs four axes for this {kind}"


def _is_unknown_composite(op: Operator) -> bool:
    return op.options.get("name") not in {f"odml.{name}" for name in _COMPOSITES.split()}


def _reads_twice(op: Operator) -> bool:
    return op.inputs[0] is op.inputs[1]


def _steps_backwards(op: Operator) -> bool:
    return op.operand(3).is_constant and bool((op.operand(3).array() < 0).any())


# Whether it gets these wrong depends on the values or on the operators nearby. All are mended, and `check` warns.
DOUBTS = (
    Quirk("SELECT_V2", layout.broadcasts_a_branch, "can decline a {kind} that broadcasts", layout.with_whole_branches),
    Quirk(
        "PADV2",
        float16_limits.has_infinite_filler,
        "can fail on a {kind} with a value beyond 65,504",
        float16_limits.finite_filler,
    ),
    Quirk("PAD PADV2", layout.pads_batch, "can miscompute a {kind} of the batch", fewer_axes.padding),
    Quirk("CUMSUM", layout.has_rows_as_batch, "can miscompute a {kind} on fewer than four axes", layout.on_four_axes),
    Quirk(
        _ARITHMETIC,
        layout.has_constant_rows,
        "can misread the constant of a {kind} on fewer than four axes",
        layout.on_four_axes,
    ),
    Quirk(
        _ARITHMETIC,
        layout.has_constant_batch,
        "can misread the constant of a {kind} whose other operand has a batch of 1",
        layout.with_whole_batch,
    ),
    Quirk(
        "ARG_MAX",
        layout.works_on_spare_lanes,
        "miscomputes an {kind} of negative values, along channels that are no multiple of 4",
        layout.arg_max_of_full_lanes,
    ),
)
QUIRKS = (
    *(quirk._replace(fault=None) for quirk in DOUBTS),
    *shared_quirks(_GPU),
    Quirk("EXPAND_DIMS SQUEEZE", always, None, pieces.as_reshape),
    Quirk("ARG_MIN", always, None, layout.arg_max_of_negated),
    Quirk("SLICE", lambda op: op.operand(0).is_constant, "the GPU cannot slice a constant"),
    Quirk("GATHER_ND", always, None, gathers.constant_gather_nd),
    Quirk("L2_NORMALIZATION", always, None, arithmetic.l2_normalization_in_steps),
    Quirk("LOG_SOFTMAX", always, None, arithmetic.log_softmax_in_steps),
    Quirk("RELU_0_TO_1", always, None, arithmetic.clamp_in_two_steps),
    Quirk("GATHER", lambda op: len(op.operand(1).shape) != 1, "the GPU gathers only by a vector", gathers.by_a_vector),
    Quirk(
        "STRIDED_SLICE",
        lambda op: bool(op.options.get("shrink_axis_mask")),
        "the GPU drops no axis in a STRIDED_SLICE",
        pieces.plain_slice,
    ),
    Quirk("SOFTMAX", lambda op: op.options.get("beta") != 1, "the GPU needs a beta of 1", arithmetic.beta_as_product),
    Quirk("STABLEHLO_COMPOSITE", _is_unknown_composite, "the GPU does not know this composite"),
    Quirk("FULLY_CONNECTED", lambda op: op.operand(0).is_constant, "the GPU needs a computed input in {kind}"),
    Quirk("STRIDED_SLICE", _steps_backwards, "the GPU takes no negative stride"),
    Quirk("MIRROR_PAD", lambda op: bool(op.options.get("mode")), "the GPU has MIRROR_PAD only in the mode REFLECT"),
    Quirk("DYNAMIC_UPDATE_SLICE", lambda op: op.operand(2).is_constant, "the GPU needs a computed start in {kind}"),
    needs_computed_first_operand(_GPU),
    Quirk(
        "TRANSPOSE_CONV",
        lambda op: op.options.get("padding", "SAME") == "SAME" and pads_by_its_input(op),
        "the GPU pads this TRANSPOSE_CONV wrongly, by the size of its input",
        windows.crop_afterwards,
    ),
    Quirk(
        "TRANSPOSE_CONV",
        layout.outgrows_a_texture,
        "the filter of this TRANSPOSE_CONV is too large for a texture of the GPU",
        layout.sum_of_halves,
    ),
    Quirk("PRELU", layout.has_other_slopes, "the GPU needs a slope for each channel in PRELU", arithmetic.prelu_as_sum),
    Quirk("BATCH_MATMUL", _reads_twice, None, arithmetic.transposed_operands),
    Quirk("EQUAL NOT_EQUAL", _reads_twice, "the GPU cannot compare a tensor with itself"),
    Quirk(
        "DIV MAXIMUM MINIMUM POW SQUARED_DIFFERENCE SUB",
        _reads_twice,
        "the GPU cannot read one tensor twice in {kind}",
        layout.on_a_copy,
    ),
    Quirk("PAD PADV2 MIRROR_PAD", layout.misreads_paddings, _FEW_AXES, layout.on_four_axes),
    Quirk("SOFTMAX", lambda op: len(op.outputs[0].shape) == 1, _FEW_AXES, layout.on_four_axes),
    Quirk(
        "REVERSE_V2",
        layout.reverses_spare_lanes,
        "the GPU reverses channels wrongly unless they are a multiple of 4",
        layout.reverse_as_gathers,
    ),
    # It can fail where one operator reads nothing but such parts.
    Quirk("SPLIT SPLIT_V UNPACK", always, None, pieces.split_as_slices),
    *four_axes_quirks(_GPU),
    Quirk("ABS DIV EXP GELU NEG POW SELECT_V2 SQRT SQUARE", has_many_axes, None, fewer_axes.elementwise),
    Quirk("GATHER", has_many_axes, None, gathers.by_a_vector),
    Quirk("SUM", has_many_axes, None, fewer_axes.reduction),
    Quirk("BATCH_MATMUL", has_many_axes, None, fewer_axes.matrix_product),
    Quirk("PACK", has_many_axes, None, pieces.pack_as_concatenation),
    Quirk("TILE", has_many_axes, None, pieces.copies_as_concatenation),
)
