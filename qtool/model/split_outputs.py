"""The parts of an output that --split-outputs took apart. Their names say which whole they make."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtool.model.tensor import Array, Tensor

_PART = re.compile(r"(.*)_part\d+", re.DOTALL)


def part_name(whole: str, number: int) -> str:
    return f"{whole}_part{number}"


def whole_name(name: str) -> str:
    return found[1] if (found := _PART.fullmatch(name)) else name


class Whole(NamedTuple):
    """An output of the float model, among those of a quantized one."""

    port: Tensor  # for several parts, one that stands for them and that the model lacks
    positions: list[int]
    axis: int = 0

    def of(self, outputs: Sequence[Array]) -> Array:
        parts = [outputs[position] for position in self.positions]
        return np.concatenate(parts, self.axis) if len(parts) > 1 else parts[0]


def wholes(ports: Sequence[Tensor], float_ports: Sequence[Tensor]) -> list[Whole]:
    """In the order of `ports`, which are the quantized model's outputs."""
    own_names = {port.name for port in ports}
    missing = {port.name: port for port in float_ports if port.name not in own_names}
    found: list[Whole] = []
    for position, port in enumerate(ports):
        if (whole := missing.get(whole_name(port.name))) is None:
            found.append(Whole(port, [position]))
        elif found and found[-1].port is whole:
            found[-1].positions.append(position)
        else:
            sides = zip(port.declared_shape, whole.declared_shape, strict=False)
            narrower = [axis for axis, (own, full) in enumerate(sides) if 0 < own != full]
            found.append(Whole(whole, [position], narrower[-1] if narrower else -1))
    return found
