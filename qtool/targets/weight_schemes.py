"""The forms that stored weights can take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from qtool.model import Tensor

# By precision, then by kind of operator ("*" for any other): the `WeightScheme.code`s that run correctly.
FormTable = Mapping[str, Mapping[str, str]]

_LAYOUTS = {"t": "per tensor", "c": "per channel", "b": "in blocks"}


class WeightScheme(NamedTuple):
    dtype: str
    per_channel: bool
    symmetric: bool
    block_size: int = 0

    @classmethod
    def of(cls, weights: Tensor) -> WeightScheme:
        if (params := weights.quantization) is None:
            return cls(weights.dtype, False, True)
        return cls(weights.dtype, params.per_channel, not params.zero_point.any(), params.block_size)

    @property
    def code(self) -> str:
        """The type without "int", then t, c or b for the layout: 8c is int8 per channel, and u8t uint8 per tensor."""
        return self.dtype.replace("int", "") + ("b" if self.block_size else "c" if self.per_channel else "t")


def in_words(code: str) -> str:
    width, layout = code[:-1], _LAYOUTS[code[-1]]
    if not width.removeprefix("u").isdigit():
        return width
    return f"{'uint' if width.startswith('u') else 'int'}{width.removeprefix('u')} {layout}"
