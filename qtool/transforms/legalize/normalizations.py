"""Makes one depthwise layer of a batch normalization that no layer could take in, as in DenseNet and ResNet v2.

PyTorch exports it as four operators. One layer rounds once, has a scale for each channel, and is faster.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set

import numpy as np

from qtool.model import Graph, Operator, Tensor, constant
from qtool.operators import Trait, has_trait
from qtool.transforms.canonicalize.fuse import as_affine
from qtool.transforms.editing import replace_operators, sole_readers
from qtool.transforms.legalize.windows import POINTWISE


def normalizations_as_layers(graph: Graph, takes: Callable[[Operator], bool], keep: Set[Tensor]) -> None:
    """Only ahead of a ReLU. Otherwise the next layer would read the same values, rounded once more."""
    only_reader, replacements = sole_readers(graph, keep), dict[Operator, list[Operator]]()
    for op in graph.operators:
        if op not in replacements and (found := _as_layer(op, only_reader)) and takes(found[0]):
            layer, steps = found
            replacements |= {step: [] for step in steps} | {steps[-1]: [layer]}
    replace_operators(graph, replacements)


def _as_layer(first: Operator, only_reader: Mapping[Tensor, Operator]) -> tuple[Operator, list[Operator]] | None:
    """With the steps that it stands for."""
    source = next((tensor for tensor in first.operands if not tensor.is_constant), None)
    if source is None or source.dtype != "float32" or len(source.shape) != 4 or source.declared_shape[-1] < 1:
        return None
    factors, offsets = np.ones(source.shape[-1]), np.zeros(source.shape[-1])
    steps: list[Operator] = []
    tensor = source
    step: Operator | None = first
    while step and (affine := as_affine(step, tensor)):
        factors, offsets = factors * affine[0], offsets * affine[0] + affine[1]
        steps.append(step)
        tensor = step.outputs[0]
        step = only_reader.get(tensor) if step.activation == "NONE" else None
    if len(steps) < 2 or not has_trait(steps[-1].activation, Trait.FUSIBLE):
        return None
    weights = constant(f"{tensor.name}/weights", factors.reshape(1, 1, 1, -1), "float32")
    bias = constant(f"{tensor.name}/bias", offsets, "float32")
    options = POINTWISE | {"depth_multiplier": 1, "fused_activation_function": steps[-1].activation}
    return Operator("DEPTHWISE_CONV_2D", [source, weights, bias], [tensor], options), steps
