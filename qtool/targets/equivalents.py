"""What may stand in for an operator, on any target whose accelerator lacks it and takes all of the equivalent."""

from __future__ import annotations

from qtool.transforms.legalize import arithmetic, directions, fewer_axes, masks_and_ids, pieces, windows
from qtool.transforms.legalize.steps import RewritePattern

EQUIVALENTS: dict[str, RewritePattern] = {
    kind: equivalent
    for kinds, equivalent in {
        "ABS LEAKY_RELU": arithmetic.as_prelu,
        "ARG_MAX": fewer_axes.along_last_axis,
        "BIDIRECTIONAL_SEQUENCE_LSTM": directions.each_direction,
        "BROADCAST_TO TILE": pieces.copies_as_concatenation,
        "CONV_2D": windows.pad_beforehand,
        "DEPTH_TO_SPACE": pieces.depth_to_space,
        "DIV": arithmetic.quotient_as_product,
        "GATHER GATHER_ND": pieces.gather_as_slices,
        "HARD_SWISH": arithmetic.hard_swish_as_product,
        "MEAN": fewer_axes.reduction_in_one_image,
        "MIRROR_PAD": pieces.mirror_as_slices,
        "PACK": pieces.pack_as_concatenation,
        "RESIZE_NEAREST_NEIGHBOR": pieces.enlargement_as_copies,
        "REVERSE_V2": pieces.reverse_as_slices,
        "SELECT SELECT_V2": lambda steps, op: masks_and_ids.select_by_products(op, steps.stats),
        "SPACE_TO_DEPTH": pieces.space_to_depth,
        "SPLIT_V UNPACK": pieces.split_as_slices,
        "SQRT": arithmetic.root_as_product,
        "SUM": arithmetic.sum_as_mean,
    }.items()
    for kind in kinds.split()
}
