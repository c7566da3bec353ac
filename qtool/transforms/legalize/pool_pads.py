"""Ahead of a max pool, mirrors the edges of an image in place of a padding that never shows.

Each window then sees the same maximum. XNNPACK pads one pixel at a time, but a mirrored padding can be spelled with
copies of whole rows.
"""

from __future__ import annotations

from qtool.model import Graph, Operator
from qtool.model.dtypes import code_range, stored_bytes
from qtool.operators import Trait, has_trait
from qtool.transforms.editing import has_constant_parameters, sole_readers, splice
from qtool.transforms.legalize.mirror_pads import mirror_with_slices
from qtool.transforms.useful_ranges import possible_outputs

_FEWEST_PIXELS = 1024  # at 9 ns each, fewer go unnoticed
_MOST_PIXEL_BYTES = 128  # a larger pixel takes longer to copy once more
_LOWEST = -1e30
_SYMMETRIC = 1


def mirror_ahead_of_pools(graph: Graph, most_joined: int) -> None:
    """In a float or a quantized graph."""
    if not (pads := [op for op in graph.operators if has_trait(op, Trait.PADS) and _is_slow(op, most_joined)]):
        return
    producers, readers = graph.producers(), sole_readers(graph, frozenset())
    mirrors = {
        pad: [Operator("MIRROR_PAD", pad.inputs[:2], pad.outputs, {"mode": _SYMMETRIC})]
        for pad in pads
        if _covers_mirror(readers.get(pad.outputs[0]), pad) and _never_shows(pad, producers.get(pad.operand(0)))
    }
    splice(graph, mirrors.get)
    mirror_with_slices(graph, (mirror for (mirror,) in mirrors.values()), most_joined)


def _is_slow(pad: Operator, most_joined: int) -> bool:
    x = pad.operand(0)
    if len(x.shape) != 4 or x.dtype not in ("float32", "int8", "uint8") or not has_constant_parameters(pad):
        return False
    is_narrow = stored_bytes(x.dtype, x.shape[3]) <= _MOST_PIXEL_BYTES and x.shape[1] * x.shape[2] >= _FEWEST_PIXELS
    return is_narrow and 0 < pad.operand(1).array().max() <= min(most_joined, *x.shape[1:3])


def _covers_mirror(pool: Operator | None, pad: Operator) -> bool:
    """Whether each window that holds a mirrored value holds its original too."""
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
