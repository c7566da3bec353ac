"""Moves a conversion from behind a PAD to ahead of it, since XNNPACK fuses a PAD only with a convolution that reads it.

By itself, a PAD of three channels takes five times as long as the convolution. A zero converts exactly.
"""

from __future__ import annotations

from qtool.model import Graph, Operator
from qtool.operators import Trait, has_trait, required_version
from qtool.transforms.editing import replace_operators, sole_readers


def convert_ahead_of_pads(graph: Graph) -> None:
    if not (pads := [op for op in graph.operators if op.kind == "PAD" and not op.operand(0).is_constant]):
        return
    readers, replacements = sole_readers(graph, frozenset()), {}
    for pad in pads:
        x, conversion = pad.operand(0), readers.get(pad.outputs[0])
        if not (conversion and has_trait(conversion, Trait.CONVERTS)):
            continue
        layer = readers.get(result := conversion.outputs[0])
        if layer and _takes_a_pad(layer):
            converted = x.replace(
                name=f"{x.name}/{result.dtype}", dtype=result.dtype, quantization=result.quantization, origin=None
            )
            steps: list[Operator] = [
                conversion.replace(inputs=[x], outputs=[converted]),
                pad.replace(inputs=[converted, *pad.inputs[1:]], outputs=[result]),
            ]
            steps[1].version = required_version(steps[1])
            replacements[conversion] = steps
    replace_operators(graph, replacements)


def _takes_a_pad(op: Operator) -> bool:
    """Not in dynamic range, where XNNPACK puts a conversion of its own between them."""
    if op.kind not in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        return False
    return op.operand(0).dtype in ("int8", "uint8") or op.operand(0).dtype == op.operand(1).dtype == "float32"
