"""Spells TILE, as Keras writes UpSampling and RepeatVector, with operators that devices have."""

from __future__ import annotations

import math
from collections.abc import Callable, Set
from typing import NamedTuple

from qtool.model import Graph, Operator, Tensor
from qtool.operators import Trait, has_trait
from qtool.transforms.editing import Shape, derived, has_fixed_shape, integers, replace_operators, reshape, sole_readers
from qtool.transforms.statistics import Statistics


class _Repeat(NamedTuple):
    """Each run of so many values comes so many times."""

    run: int
    times: int


def tile_as_resize(
    graph: Graph, stats: Statistics, accepts: Callable[[Operator], bool], keep: Set[Tensor] = frozenset()
) -> None:
    """Only where the target does not accept the TILE itself."""
    if all(map(accepts, filter(_is_plain_tile, graph.operators))):
        return
    only_reader = sole_readers(graph, keep)
    replacements: dict[Operator, list[Operator]] = {}
    seen: set[Operator] = set()
    for op in graph.operators:
        chain = [op] if op not in seen and _belongs(op) else []
        while chain and (following := only_reader.get(chain[-1].outputs[0])) and _belongs(following):
            chain.append(following)
        seen.update(chain)
        tiles = [link for link in chain if link.kind == "TILE"]
        repeats = [] if all(map(accepts, tiles)) else [repeat for tile in tiles for repeat in _repeats(tile)]
        spellings = (spell(op.operand(0), repeats, chain[-1].outputs[0], stats) for spell in (_resized, _joined))
        if repeats and (steps := next((each for each in spellings if all(map(accepts, each))), None)):
            replacements[chain[-1]] = steps
    replace_operators(graph, replacements)


def _is_plain_tile(op: Operator) -> bool:
    return op.kind == "TILE" and op.operand(1).is_constant and op.operand(1).size == len(op.operand(0).shape)


def _belongs(op: Operator) -> bool:
    if not (_is_plain_tile(op) or has_trait(op, Trait.RESHAPES)):
        return False
    return all(t.dtype == "float32" and has_fixed_shape(t) and t.size for t in (op.operand(0), op.outputs[0]))


def _repeats(tile: Operator) -> list[_Repeat]:
    shape, multiples = tile.operand(0).shape, tile.operand(1).array().tolist()
    return [_Repeat(math.prod(shape[axis:]), times) for axis, times in enumerate(multiples) if times > 1]


def _resized(source: Tensor, repeats: list[_Repeat], result: Tensor, stats: Statistics) -> list[Operator]:
    steps: list[Operator] = []

    def scratch(shape: Shape) -> Tensor:
        return _like(result, f"resized{len(steps)}", shape, stats)

    while repeats:
        # Rows and then pixels take one resize.
        is_pair = len(repeats) > 1 and repeats[0].run % repeats[1].run == 0
        rows, pixels = repeats[:2] if is_pair else (_Repeat(source.size, 1), repeats[0])
        repeats = repeats[1 + is_pair :]
        image = (1, source.size // rows.run, rows.run // pixels.run, pixels.run)
        if source.shape != image:
            steps.append(reshape(source, source := scratch(image)))
        size = (image[1] * rows.times, image[2] * pixels.times)
        inputs: list[Tensor | None] = [source, integers(f"{result.name}/size", size)]
        source = result if not repeats and result.shape == (1, *size, pixels.run) else scratch((1, *size, pixels.run))
        # From a pixel's corner, the kernel's float arithmetic can land in the pixel before.
        steps.append(Operator("RESIZE_NEAREST_NEIGHBOR", inputs, [source], {"half_pixel_centers": True}, version=3))
    return steps if source is result else [*steps, reshape(source, result)]


def _joined(source: Tensor, repeats: list[_Repeat], result: Tensor, stats: Statistics) -> list[Operator]:
    """For a target that cannot resize."""
    steps = []
    for number, (run, times) in enumerate(repeats):
        rows = _like(result, f"rows{number}", (source.size // run, run), stats)
        joined = _like(result, f"joined{number}", (source.size // run, run * times), stats)
        steps += [reshape(source, rows), Operator("CONCATENATION", [rows] * times, [joined], {"axis": 1})]
        source = joined
    return [*steps, reshape(source, result)]


def _like(result: Tensor, name: str, shape: Shape, stats: Statistics) -> Tensor:
    tensor = derived(result, name, shape)
    stats.set_like(result, tensor, same_channels=shape[-1:] == result.shape[-1:])
    return tensor
