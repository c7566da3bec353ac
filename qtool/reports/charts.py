"""Inline SVG charts. Colours come from the page's style sheet."""

from __future__ import annotations

import math
from collections.abc import Iterable
from html import escape
from typing import NamedTuple

from qtool.reports import content
from qtool.reports.results.compare import ChannelRanges, CompareReport, Histograms

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 10, 24
# Above this an error no longer matters, and below 0 dB nothing is left, so the chart spends no room there.
_DECIBELS_SHOWN = (-10.0, 70.0)
_SERIES = {"sqnr_db": "so-far", "own_sqnr_db": "own", "effect_db": "effect"}
_LETTER, _LINE = 8.5, 16  # pixels, at the size that a phone shows


class Point(NamedTuple):
    x: float
    y: float
    name: str
    style: str
    tip: str


class Plot:
    """Maps values to pixels and gathers the shapes."""

    def __init__(self, size: tuple[int, int], xs: tuple[float, float], ys: tuple[float, float]) -> None:
        self._width, self._height = size
        self._xs, self._ys = xs, ys
        self.shapes: list[str] = []

    def x(self, value: float) -> float:
        return round(_LEFT + _fraction(value, *self._xs) * (self._width - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        return round(self._height - _BOTTOM - _fraction(value, *self._ys) * (self._height - _TOP - _BOTTOM), 1)

    def line(self, style: str, points: Iterable[tuple[float, float]]) -> None:
        path = " ".join(f"{self.x(x)},{self.y(y)}" for x, y in points)
        self.shapes.append(f'<polyline class="{style}" points="{path}"/>')

    def rule(self, style: str, y: float) -> None:
        self.line(style, [(x, y) for x in self._xs])

    def label(self, style: str, x: float, y: float, text: str) -> None:
        self.shapes.append(f'<text class="{style}" x="{x}" y="{y:.1f}">{text}</text>')

    def axes(self, x_ticks: dict[float, str], y_ticks: dict[float, str]) -> None:
        for value, text in y_ticks.items():
            self.rule("grid", value)
            self.label("end", _LEFT - 6, self.y(value) + 4, text)
        for value, text in x_ticks.items():
            self.label("middle", self.x(value), self._height - 6, text)

    def scatter(self, points: list[Point]) -> None:
        """Each name takes the nearest place where it covers no other name and no point, with a line if that is far."""
        centres = [(self.x(point.x), self.y(point.y)) for point in points]
        taken = [(x, y, 10.0) for x, y in centres]  # middles and widths
        for point, (x, y) in zip(points, centres, strict=True):
            width = _LETTER * len(point.name)
            places = [
                (x + side * (width / 2 + 9), y + row * _LINE)
                for row in sorted(range(-6, 7), key=abs)
                for side in (1, -1)
                if _LEFT <= x + side * (width + 9) <= self._width
                and _LINE / 2 < y + row * _LINE < self._height - _BOTTOM
            ]
            free = (
                (across, down)
                for across, down in places
                if all(abs(across - a) > (width + w) / 2 or abs(down - d) >= _LINE - 1 for a, d, w in taken)
            )
            across, down = next(free, (x, y - _LINE))
            taken.append((across, down, width))
            is_right = across > x
            edge = round(x + (9 if is_right else -9), 1)
            if down != y:
                self.shapes.append(f'<polyline class="leader" points="{x},{y} {edge},{down:.1f}"/>')
            tip = f"<title>{escape(point.tip)}</title>"
            self.shapes.append(f'<circle class="{point.style}" cx="{x}" cy="{y}" r="5">{tip}</circle>')
            self.label("name" if is_right else "name end", edge, down + 4, point.name)

    def svg(self, description: str) -> str:
        box = f"0 0 {self._width} {self._height}"
        return f'<svg viewBox="{box}" role="img" aria-label="{description}">{"".join(self.shapes)}</svg>'


def error_along_graph(report: CompareReport) -> str:
    tensors = report["tensors"]
    plot = Plot((960, 210), (0.5, len(tensors) + 0.5), _DECIBELS_SHOWN)
    positions = {x: label for x, label in ticks(1, len(tensors), 12).items() if x == int(x)}
    plot.axes(positions, {level: f"{level} dB" for level in range(0, 70, 20)})
    for key in ("sqnr_db", "own_sqnr_db"):
        plot.line(_SERIES[key], enumerate((tensor[key] for tensor in tensors), 1))
    ranks = {suspect["tensor"]: rank for rank, suspect in enumerate(report["blame"], 1)}
    for index, tensor in enumerate(tensors):
        x, y = plot.x(index + 1), plot.y(tensor["effect_db"])
        tip = escape(f"{content.layer_title(tensor)}: {content.in_decibels(tensor['effect_db'])}")
        style, radius = ("effect blamed", 8) if index in ranks else ("effect", 3)
        plot.shapes.append(f'<circle class="{style}" cx="{x}" cy="{y}" r="{radius}"><title>{tip}</title></circle>')
        if index in ranks:
            plot.label("middle rank", x, y + 4, str(ranks[index]))
    return plot.svg("SQNR of each tensor, in the order of execution")


def histograms(histogram: Histograms, clip_range: list[float] | None) -> str:
    """Counts are on a logarithmic axis, because the rare values are the ones that set a range."""
    low, high = histogram["range"]
    top = math.log10(1 + max(1, *histogram["float"], *histogram["quantized"]))
    plot = Plot((470, 150), (low, high), (0, top))
    decades = range(0, int(top) + 1, 1 + int(top) // 4)
    plot.axes(ticks(low, high, 5), {math.log10(1 + 10**power): f"{10**power:,}" for power in decades})
    for series in ("float", "quantized"):
        width = (high - low) / len(histogram[series])
        tops = [
            (low + width * (i + side), math.log10(1 + n)) for i, n in enumerate(histogram[series]) for side in (0, 1)
        ]
        plot.line(series, [(low, 0), *tops, (high, 0)])
    for limit in clip_range or ():
        plot.line("limit", [(limit, 0), (limit, top)])
    return plot.svg("Histograms of the float and quantized values")


def channel_ranges(channels: ChannelRanges, clip_range: list[float] | None) -> str:
    lows, highs = channels["low"], channels["high"]
    low, high = min([*lows, *(clip_range or ())]), max([*highs, *(clip_range or ())])
    plot = Plot((470, 150), (-0.5, channels["count"] - 0.5), (low, high))
    positions = {x: label for x, label in ticks(0, channels["count"] - 1, 6).items() if x == int(x)}
    plot.axes(positions, ticks(low, high, 4))
    width = channels["count"] / len(lows)
    for index, (bottom, top) in enumerate(zip(lows, highs, strict=True)):
        left, right = (width * (index + side) - 0.5 for side in (0.15, 0.85))
        plot.line("channel", [(left, bottom), (left, top), (right, top), (right, bottom), (left, bottom)])
    for limit in clip_range or ():
        plot.rule("limit", limit)
    return plot.svg("The range of each channel")


def _fraction(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0.0), 1.0) if high > low else 0.5


def ticks(low: float, high: float, most: int) -> dict[float, str]:
    """Round values between the ends, with their labels."""
    if high <= low:
        return {low: f"{low:.3g}"}
    magnitude = 10.0 ** math.floor(math.log10((high - low) / most))
    step = next(magnitude * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (magnitude * factor) <= most)
    return {n * step: f"{n * step:.4g}" for n in range(math.ceil(low / step), math.floor(high / step) + 1)}
