"""Turns SPACE_TO_BATCH_ND, convolution, BATCH_TO_SPACE_ND into one dilated convolution."""

from __future__ import annotations

from collections.abc import Mapping, Set

import numpy as np

from qtool.model import Array, Graph, Operator, Tensor
from qtool.operators import Trait, has_trait
from qtool.transforms.canonicalize.fuse import as_affine
from qtool.transforms.editing import (
    has_constant_parameters,
    has_fixed_shape,
    integers,
    replace_operators,
    reshape,
    sole_readers,
)

_DILATIONS = {1: "dilation_h_factor", 2: "dilation_w_factor"}  # by axis


def dilate_convolutions(graph: Graph, keep: Set[Tensor] = frozenset()) -> None:
    """Where the shapes are fixed. The tensors in `keep` stay as they are."""
    starts = [op for op in graph.operators if op.kind == "SPACE_TO_BATCH_ND"]
    only_reader = sole_readers(graph, keep)
    replacements: dict[Operator, list[Operator]] = {}
    for start in starts:
        if chain := _chain(start, only_reader):
            replacements |= {op: [] for op in chain}
            replacements[chain[-1]] = _dilated(chain)
    replace_operators(graph, replacements)


def _chain(start: Operator, only_reader: Mapping[Tensor, Operator]) -> list[Operator] | None:
    """From `start` to the BATCH_TO_SPACE_ND that undoes it."""
    chain = [start]
    while chain[-1].kind != "BATCH_TO_SPACE_ND":
        tensor = chain[-1].outputs[0]
        if tensor not in only_reader or not has_fixed_shape(tensor) or tensor.dtype != "float32":
            return None
        chain.append(only_reader[tensor])
        if not _keeps_phases_apart(chain[-1], tensor, start.operand(1).size):
            return None
    end, source = chain[-1], start.operand(0)
    if not (has_constant_parameters(start) and has_constant_parameters(end)):
        return None
    same_blocks = np.array_equal(start.operand(1).array(), end.operand(1).array())
    same_axes = len(source.shape) == len(end.outputs[0].shape) == start.operand(1).size + 2
    return chain if same_blocks and same_axes and any(map(_is_convolution, chain)) else None


def _is_convolution(op: Operator) -> bool:
    return op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D")


def _keeps_phases_apart(op: Operator, tensor: Tensor, spatial_axes: int) -> bool:
    if _is_convolution(op):
        steps = [op.options.get(name, 1) for name in ("stride_h", "stride_w", *_DILATIONS.values())]
        unpadded = op.options.get("padding") == "VALID" or op.operand(1).shape[1:3] == (1, 1)
        return op.operand(1).is_constant and unpadded and set(steps) == {1}
    if has_trait(op, Trait.RESHAPES):  # Conv1D adds an axis of length 1, and takes it away again
        before, after = tensor.shape, op.outputs[0].shape
        same_ends = (before[:1], before[-1:]) == (after[:1], after[-1:])
        return spatial_axes == 1 and len(after) in (3, 4) and same_ends and max(before[1:-1]) == max(after[1:-1])
    return op.kind == "BATCH_TO_SPACE_ND" or has_trait(op, Trait.CLAMPS) or as_affine(op, tensor) is not None


def _dilated(chain: list[Operator]) -> list[Operator]:
    start, *middle, end = chain
    source, result, blocks = start.operand(0), end.outputs[0], start.operand(1).array().reshape(-1)
    pads, crops = start.operand(2).array().reshape(-1, 2), end.operand(2).array().reshape(-1, 2)
    spared = np.minimum(pads, crops)  # padding that only fills the last block is cropped again
    pads, crops = pads - spared, crops - spared
    reach = (np.subtract(start.outputs[0].shape[1:-1], end.operand(0).shape[1:-1])) * blocks
    convolutions = [op for op in middle if _is_convolution(op)]
    is_same = np.array_equal(pads, np.stack([reach // 2, reach - reach // 2], 1))
    is_same &= all(has_trait(op, Trait.RESHAPES) for op in middle[: middle.index(convolutions[0])])
    is_same &= all(op.operand(1).shape[1:3] == (1, 1) for op in convolutions[1:])

    steps, current, axes = [], source, list(range(1, len(blocks) + 1))
    lengths = np.array(source.shape[1:-1]) + (0 if is_same else pads.sum(1))
    if pads.any() and not is_same:
        current = _moved(start.outputs[0], source.shape[0], axes, lengths)
        steps.append(Operator("PAD", [source, integers(f"{current.name}/pads", [[0, 0], *pads, [0, 0]])], [current]))
    for before, op in zip(chain, middle, strict=False):
        output = op.outputs[0]
        if has_trait(op, Trait.RESHAPES):
            axes = [len(output.shape) - 2 - int(np.argmax(output.shape[-2:0:-1]))]
            steps.append(reshape(current, _moved(output, source.shape[0], axes, lengths)))
        else:
            step = op.replace(inputs=[current if tensor is before.outputs[0] else tensor for tensor in op.inputs])
            if _is_convolution(op):
                sizes = np.take(op.operand(1).shape, axes)
                step.options |= {
                    _DILATIONS[a]: int(b) for a, b, size in zip(axes, blocks, sizes, strict=True) if size > 1
                }
                step.options["padding"] = "SAME" if is_same else "VALID"
                step.version = max(op.version, 2) if op.kind == "DEPTHWISE_CONV_2D" else op.version
                lengths = lengths - (0 if is_same else (sizes - 1) * blocks)
            _moved(output, source.shape[0], axes, lengths)
            steps.append(step)
        current = output
    if crops.any():
        begin = integers(f"{result.name}/begin", [0, *crops[:, 0], 0])
        return [*steps, Operator("SLICE", [current, begin, integers(f"{result.name}/size", result.shape)], [result])]
    steps[-1].outputs = [result]
    return steps


def _moved(tensor: Tensor, batch: int, axes: list[int], lengths: Array) -> Tensor:
    """It holds the same channels as before, so its statistics stand. Its order is no longer the original's."""
    shape = [batch, *tensor.shape[1:]]
    for axis, length in zip(axes, lengths.tolist(), strict=True):
        shape[axis] = length
    tensor.shape, tensor.origin = tuple(shape), None
    return tensor
