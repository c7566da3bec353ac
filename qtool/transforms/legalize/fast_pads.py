"""Spares XNNPACK the PADs that it cannot fuse with a convolution. It runs those one pixel at a time.

By itself, a PAD of three channels takes five times as long as the convolution behind it.
"""

from __future__ import annotations

from qtool.model import Graph, Operator, Tensor, constant
from qtool.model.dtypes import code_range, stored_bytes
from qtool.operators import Trait, has_trait, required_version
from qtool.transforms.editing import has_constant_parameters, integers, replace_operators, resized, sole_readers
from qtool.transforms.legalize.mirror_pads import mirror_with_slices
from qtool.transforms.legalize.quantized_layers import resized_like, slice_along
from qtool.transforms.useful_ranges import possible_outputs

_FEWEST_PIXELS = 1024  # at 9 ns each, fewer go unnoticed
_MOST_PIXEL_BYTES = 128  # a larger pixel takes longer to copy once more
_LOWEST = -1e30
_SYMMETRIC = 1


def speed_up_pads(graph: Graph, most_joined: int) -> None:
    """In a float or a quantized graph."""
    if not (pads := [op for op in graph.operators if has_trait(op, Trait.PADS) and not op.operand(0).is_constant]):
        return
    producers, readers = graph.producers(), sole_readers(graph, frozenset())
    replacements: dict[Operator, list[Operator]] = {}
    for pad in pads:
        reader = readers.get(pad.outputs[0])
        if (
            pad.kind == "PAD"
            and reader
            and has_trait(reader, Trait.CONVERTS)
            and _fuses(readers.get(reader.outputs[0]))
        ):
            replacements[reader] = _converted_first(pad, reader)
        elif (pad.kind == "PAD" and _fuses(reader)) or not _is_slow(pad, most_joined):
            continue
        elif _covers_mirror(reader, pad) and _never_shows(pad, producers.get(pad.operand(0))):
            replacements[pad] = [Operator("MIRROR_PAD", pad.inputs[:2], pad.outputs, {"mode": _SYMMETRIC})]
        elif pad.kind == "PAD" and pad.operand(0).dtype == "float32":
            replacements[pad] = _with_joined_columns(pad)
    replace_operators(graph, replacements)
    if mirrors := [first for first, *_ in replacements.values() if first.kind == "MIRROR_PAD"]:
        mirror_with_slices(graph, mirrors, most_joined)


def _fuses(op: Operator | None) -> bool:
    """Not in dynamic range, where XNNPACK puts a conversion of its own ahead of it."""
    if op is None or op.kind not in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        return False
    return op.operand(0).dtype in ("int8", "uint8") or op.operand(0).dtype == op.operand(1).dtype == "float32"


def _converted_first(pad: Operator, conversion: Operator) -> list[Operator]:
    """A zero converts exactly."""
    x, result = pad.operand(0), conversion.outputs[0]
    converted = x.replace(name=f"{x.name}/{result.dtype}", dtype=result.dtype, quantization=result.quantization)
    converted.origin, padding = None, pad.replace(inputs=[converted, *pad.inputs[1:]], outputs=[result])
    padding.version = required_version(padding)
    return [conversion.replace(inputs=[x], outputs=[converted]), padding]


def _is_slow(pad: Operator, most_joined: int) -> bool:
    """Whether it adds a few columns to an image of many small pixels. Rows alone are copied whole."""
    x = pad.operand(0)
    if len(x.shape) != 4 or x.dtype not in ("float32", "int8", "uint8") or not has_constant_parameters(pad):
        return False
    if -1 in x.declared_shape[1:3]:  # it might get fewer columns than the padding is made of
        return False
    is_narrow = stored_bytes(x.dtype, x.shape[3]) <= _MOST_PIXEL_BYTES and x.shape[1] * x.shape[2] >= _FEWEST_PIXELS
    images, rows, columns, channels = pad.operand(1).array().max(axis=1).tolist()
    return is_narrow and images == channels == 0 < columns and max(rows, columns) <= min(most_joined, *x.shape[1:3])


def _with_joined_columns(pad: Operator) -> list[Operator]:
    """The PAD then adds only rows. The zeros come from the image's first columns, so they have its height.

    Those are clamped to 0 from both sides, since an infinity times 0 would be NaN.
    """
    x, result, paddings = pad.operand(0), pad.outputs[0], pad.operand(1).array().tolist()
    steps: list[Operator] = []
    zeros: dict[int, Tensor] = {}
    for width in sorted(set(paddings[2]) - {0}):
        edge, low, zeros[width] = (resized_like(x, f"{n}_{width}", width, axis=2) for n in ("edge", "low", "zeros"))
        steps += [slice_along(x, 2, 0, edge), Operator("MINIMUM", [edge, constant("zero", 0)], [low])]
        steps.append(Operator("RELU", [low], [zeros[width]]))
    wide = resized_like(x, "wide", result.shape[2], axis=2)
    wide.shape_signature = result.shape_signature and resized(result.shape_signature, 1, x.declared_shape[1])
    parts = filter(None, [zeros.get(paddings[2][0]), x, zeros.get(paddings[2][1])])
    rows = integers("rows", [[0, 0], paddings[1], [0, 0], [0, 0]])
    return [*steps, Operator("CONCATENATION", list(parts), [wide], {"axis": 2}), pad.replace(inputs=[wide, rows])]


def _covers_mirror(pool: Operator | None, pad: Operator) -> bool:
    """Whether a max pool reads it, and each window that would hold a mirrored value holds its original too."""
    if not pool or pool.kind != "MAX_POOL_2D" or pool.options.get("padding") != "VALID":
        return False
    window = 1, pool.options["filter_height"], pool.options["filter_width"], 1
    return bool((2 * pad.operand(1).array().max(axis=1) <= window).all())


def _never_shows(pad: Operator, source: Operator | None) -> bool:
    x, filler = pad.operand(0), pad.input(2)
    if x.quantization:
        return bool((filler.array() if filler else x.quantization.zero_point).max() == code_range(x.dtype)[0])
    value = float(filler.array().max()) if filler else 0.0
    return x.dtype == "float32" and value <= max(possible_outputs(source)[0] if source else _LOWEST, _LOWEST)
