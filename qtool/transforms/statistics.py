"""Statistics of a float model's activations."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from qtool.model import Array, Tensor
from qtool.numerics.statistics import min_max
from qtool.operators import Range
from qtool.transforms.canonicalize.fold_constants import real_slabs


@dataclass(eq=False, repr=False)
class Statistics:
    """Facts, never choices. Calibration's own are read-only; a transform keeps its copy true of the new graph."""

    ranges: dict[Tensor, Range] = field(default_factory=dict)  # a tensor that never held a value is missing
    channels: dict[Tensor, tuple[Array, Array]] = field(default_factory=dict)  # extremes along the last axis
    floors: dict[Tensor, float] = field(default_factory=dict)  # for a softmax's output: its input's lowest row maximum
    margins: dict[Tensor, Range] = field(default_factory=dict)  # never to be clipped: factors to grow each end by
    top_k_peaks: dict[Tensor, Array] = field(default_factory=dict)  # [k, 2, channels]: see tails.py
    flat_below: dict[Tensor, Array] = field(default_factory=dict)  # for each channel: lower values change no result
    saturating: dict[Tensor, Range] = field(default_factory=dict)  # outputs whose reader ignores values beyond
    samples: int = 0
    _constants: dict[Tensor, Range] = field(default_factory=dict)  # a cache

    def range_of(self, tensor: Tensor) -> Range | None:
        if not (tensor.is_constant and tensor.size):
            return self.ranges.get(tensor)
        if tensor not in self._constants:
            lows, highs = zip(*(min_max(slab) for _, slab in real_slabs(tensor)), strict=True)
            self._constants[tensor] = min(lows), max(highs)
        return self._constants[tensor]

    def set_range(self, tensor: Tensor, extremes: Range | None) -> None:
        self.channels.pop(tensor, None)
        self.top_k_peaks.pop(tensor, None)
        self.flat_below.pop(tensor, None)
        if extremes:
            self.ranges[tensor] = extremes

    def set_like(self, source: Tensor, target: Tensor, same_channels: bool) -> None:
        """Notes that `target` now holds the values of `source`, in another shape."""
        self.set_range(target, self.range_of(source))
        facts: list[dict[Tensor, Any]] = [self.margins, self.channels, self.top_k_peaks]
        for fact in facts if same_channels else facts[:1]:
            fact.pop(target, None)
            if source in fact:
                fact[target] = fact[source]

    def adopt(self, tensor: Tensor, other: Statistics) -> None:
        """Replaces a tensor's extremes by those of another calibration."""
        self.set_range(tensor, other.ranges[tensor])
        if tensor in other.channels:
            self.channels[tensor] = other.channels[tensor]
        if tensor in other.top_k_peaks:
            self.top_k_peaks[tensor] = other.top_k_peaks[tensor]

    def set_channels(self, tensor: Tensor, lows: Array, highs: Array) -> None:
        self.channels[tensor] = lows, highs
        self.ranges[tensor] = float(lows.min()), float(highs.max())

    def read_only(self) -> Statistics:
        return self._with_each(MappingProxyType)

    def copy(self) -> Statistics:
        return self._with_each(dict)

    def remapped(self, tensor_map: dict[Tensor, Tensor]) -> Statistics:
        """The same facts about a copy of the model."""

        def renamed(facts: Mapping[Tensor, Any]) -> dict[Tensor, Any]:
            return {tensor_map[tensor]: value for tensor, value in facts.items() if tensor in tensor_map}

        return replace(self._with_each(renamed), _constants=renamed(self._constants))

    def _with_each(self, convert: Callable[[Mapping[Tensor, Any]], Any]) -> Statistics:
        names = ("ranges", "channels", "floors", "margins", "top_k_peaks", "flat_below", "saturating")
        return replace(self, **{name: convert(getattr(self, name)) for name in names})
